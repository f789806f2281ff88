fn main() -> std::process::ExitCode {
    if cfg!(target_feature = "crt-static") {
        svctrace::node::avoid_name_service_plugins();
    }
    svctrace::cli::main()
}

fn main() -> std::process::ExitCode {
    svctrace::cli::main()
}

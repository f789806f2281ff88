/// A traced packet makes a few small allocations, which cost the C library four times as much.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    svctrace::main()
}

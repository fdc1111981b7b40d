/// The deployed build is static, and musl's own allocator would take a fifth of its CPU time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A freed block of this size or more returns to the operating system at once.
const IMMEDIATE_PURGE_KIB: std::ffi::c_long = 4 << 10;

fn main() -> std::process::ExitCode {
    // By default freed memory stays resident briefly, so consecutive large bodies would exceed the budgets.
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, IMMEDIATE_PURGE_KIB);
    outlast::cli::main()
}

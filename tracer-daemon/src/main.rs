//! The `leaklined` program. Its code is a library so that the fuzz targets can link to it.

fn main() -> std::process::ExitCode {
    leaklined::main()
}

fn main() -> std::process::ExitCode {
    supervise::cli::main()
}

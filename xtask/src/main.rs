//! `cargo xtask TASK` does everything that plain cargo does not.

mod arch;
mod bench;
mod dist;
mod embedded;
mod fuzz;
mod gpu;
mod imports;
mod lint;
mod shell;
mod suite;
mod tidy;
mod tools;
mod vm;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Build automation for leakline.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build leakline and trace its built-in leaky trainer.
    Demo,
    /// Install what the tests need, then run the lints, the unit tests and the end-to-end tests,
    /// except for the long ones and those of `fixtures/cases`.
    Test,
    /// Install what the tests need.
    Setup,
    /// Run rustfmt, clippy, ruff, mypy and tidy, and check that the embedded objects match their source.
    Lint,
    /// Check that imports go in one direction, and that no files import each other in a circle.
    Tidy,
    /// Run the tests that need no root: the unit tests, the replays and a share of the calibration.
    Unit,
    /// Run all the end-to-end tests on this kernel. With `vm` first, run them on other kernels and processors, under QEMU.
    E2e {
        /// Passed to the test harness: a part of the names of the tests to run, for example.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filters: Vec<String>,
    },
    /// Measure how much leakline, memray and heaptrack slow training. Run it as root.
    Bench {
        /// The tracers to measure [default: all]
        tools: Vec<bench::Tool>,
        /// The models to train.
        #[arg(long = "model", value_parser = bench::MODELS, default_values = bench::MODELS)]
        models: Vec<String>,
        /// The length of each measurement.
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(10..))]
        seconds: u32,
    },
    /// Print the judgement's error rates on generated traces, and fail if one misses its target.
    #[command(disable_help_flag = true)]
    Calibrate {
        /// See `cargo xtask calibrate --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Keep recordings in `fixtures/replays`, with neutral paths.
    AddReplay {
        /// Each recording gives its file name to its replay.
        #[arg(required = true)]
        recordings: Vec<PathBuf>,
    },
    /// Fuzz the readers of recordings, of CPython's memory, of the job's output and of settings.
    Fuzz {
        /// The targets to run.
        #[arg(value_parser = fuzz::TARGETS, default_values = fuzz::TARGETS)]
        targets: Vec<String>,
        /// The length of each run.
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..100_000))]
        minutes: u32,
    },
    /// Test on a real GPU, with stripped binaries. Run it as root.
    GpuTest {
        /// A Python that has PyTorch.
        #[arg(long, default_value = "python3")]
        python: PathBuf,
        /// Only fill `target/gpu-test`, to be copied to a machine that has a GPU.
        #[arg(long)]
        pack: bool,
    },
    /// Check that the daemon's memory levels off over a long trace. Run it as root.
    Soak {
        /// The length of the trace.
        #[arg(long, default_value_t = 30)]
        minutes: u32,
    },
    /// Measure leakline's time to start, its memory for an idle job and its CPU for 200 threads. Run it as root.
    BenchDaemon,
    /// Measure the search for a holder in a job of 4 GiB and 5 million objects. Run it as root.
    BenchHolder,
    /// Measure how long a recording of 10,000 epochs and 100,000 stacks takes to open.
    BenchReport,
    /// Measure how much `run` slows a job that starts 1,000 short subprocesses
    BenchSubprocesses,
    /// Make the tarball, the .deb and the wheel in `target/dist`, and run the demo from each.
    Dist,
    /// Compile the eBPF programs and the sampler into the objects that the binaries embed.
    BuildEmbedded,
}

fn run_task(task: Task) -> Result<()> {
    match task {
        Task::Demo => suite::demo(),
        Task::Test => suite::all(),
        Task::Unit => suite::unit(),
        Task::Bench { tools, models, seconds } => bench::run(&tools, &models, seconds),
        Task::Calibrate { flags } => suite::calibration("calibrate", flags),
        Task::AddReplay { recordings } => suite::calibration(
            "add-replay",
            recordings.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?,
        ),
        Task::Soak { minutes } => bench::soak(minutes),
        Task::BenchDaemon => bench::daemon(),
        Task::BenchHolder => bench::holder(),
        Task::BenchReport => bench::report(),
        Task::BenchSubprocesses => bench::subprocesses(),
        Task::GpuTest { python, pack } => gpu::test(&python, pack),
        Task::Fuzz { targets, minutes } => fuzz::run(&targets, minutes),
        Task::Dist => dist::dist(),
        Task::Setup => tools::install_for_tests(),
        Task::Tidy => tidy::check(),
        Task::Lint => lint::all(),
        Task::E2e { filters } => {
            tools::install_for_tests()?;
            if filters.first().is_some_and(|word| word == "vm") {
                return vm::test(&filters[1..]);
            }
            tools::install_for_long_tests()?;
            suite::end_to_end(&filters, || ())
        }
        Task::BuildEmbedded => embedded::build(),
    }
}

fn main() -> ExitCode {
    match run_task(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

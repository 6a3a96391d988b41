//! `allot completions` and `allot man-pages`, for all three programs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use clap::{CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::output;
use crate::daemon;

#[derive(Clone, Copy, ValueEnum)]
enum Program {
    Allot,
    AllotMaster,
    AllotAgent,
}

impl Program {
    fn command(self) -> clap::Command {
        match self {
            Self::Allot => super::Cli::command(),
            Self::AllotMaster => daemon::master::command(),
            Self::AllotAgent => daemon::agent::command(),
        }
    }
}

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(allot completions bash)
  allot completions fish allot-agent > ~/.config/fish/completions/allot-agent.fish";

/// Print a shell completion script
#[derive(clap::Args)]
#[command(after_help = COMPLETIONS_EXAMPLES)]
pub struct Completions {
    /// The shell to print it for
    #[arg(ignore_case = true)]
    shell: Shell,
    /// The program to complete
    #[arg(default_value = "allot")]
    program: Program,
}

pub fn completions(args: &Completions) -> anyhow::Result<()> {
    let mut command = args.program.command();
    // The generator panics if a write fails, so it does not get stdout itself.
    let name = command.get_name().to_owned();
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    output::bytes(io::stdout(), &script)
}

/// Write the man pages of allot, its commands and both daemons
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot man-pages ~/.local/share/man")]
pub struct ManPages {
    /// Where to make the directories man1 and man8
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn man_pages(ManPages { directory }: &ManPages) -> anyhow::Result<()> {
    write_pages(directory)
        .with_context(|| format!("cannot write the man pages to {}", directory.display()))
}

/// The daemons go in section 8, which also keeps `allot-agent` apart from `allot agent`.
fn write_pages(directory: &Path) -> io::Result<()> {
    let commands = directory.join("man1");
    let daemons = directory.join("man8");
    fs::create_dir_all(&commands)?;
    fs::create_dir_all(&daemons)?;
    for daemon in [Program::AllotMaster, Program::AllotAgent] {
        clap_mangen::Man::new(daemon.command()).section("8").generate_to(&daemons)?;
    }
    clap_mangen::generate_to(Program::Allot.command(), commands)
}

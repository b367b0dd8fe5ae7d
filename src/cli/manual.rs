//! Man pages and shell completions, made from the definition of the arguments.

use super::args::Cli;
use clap::CommandFactory;
use clap_complete::Shell;
use std::path::Path;
use std::{fs, io};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "keelfs"),
    (Shell::Zsh, "zsh/site-functions", "_keelfs"),
    (Shell::Fish, "fish/vendor_completions.d", "keelfs.fish"),
];

/// Writes them to their usual places under a data directory such as `/usr/share`.
pub fn write(data_directory: &Path) -> io::Result<()> {
    let make = |name| {
        let directory = data_directory.join(name);
        fs::create_dir_all(&directory).map(|()| directory)
    };
    clap_mangen::generate_to(Cli::command(), make("man/man1")?)?;
    for (shell, directory, file) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "keelfs", &mut script);
        fs::write(make(directory)?.join(file), script)?;
    }
    Ok(())
}

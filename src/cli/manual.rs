//! Man pages and shell completions, made from the definition of the arguments.

use super::args::Cli;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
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
    let (mut program, pages) = (Cli::command().disable_help_subcommand(true), make("man/man1")?);
    program.build();
    write_pages(&program, &pages)?;
    for (shell, directory, file) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "keelfs", &mut script);
        fs::write(make(directory)?.join(file), script)?;
    }
    Ok(())
}

fn write_pages(command: &Command, directory: &Path) -> io::Result<()> {
    // clap_mangen would run the examples together, under the heading EXTRA.
    let (page, mut text) = (Man::new(command.clone().after_help(None::<&str>)), Vec::new());
    page.render(&mut text)?;
    if let Some(help) = command.get_after_help().map(ToString::to_string) {
        let mut examples = Roff::new();
        examples.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in help.lines().skip(1) {
            examples.text([roman(line.trim())]);
        }
        examples.control("fi", []).to_writer(&mut text)?;
    }
    fs::write(directory.join(page.get_filename()), text)?;
    command.get_subcommands().filter(|below| !below.is_hide_set()).try_for_each(|below| write_pages(below, directory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_has_its_examples_under_that_name() {
        let scratch = tempfile::tempdir().unwrap();
        write(scratch.path()).unwrap();
        let pages = scratch.path().join("man/man1");
        assert!(pages.join("keelfs-disk-add.1").exists());
        for page in fs::read_dir(pages).unwrap() {
            let text = fs::read_to_string(page.unwrap().path()).unwrap();
            assert!(text.contains(".SH EXAMPLES\n.nf\nkeelfs ") && !text.contains("EXTRA"), "{text}");
        }
    }
}

//! The ways that mount(8) calls the program, translated into a `mount` command.

use super::args::Cli;
use clap::{CommandFactory, Parser};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The names that the program has for mount(8), less their `.keelfs`.
const HELPERS: [&str; 3] = ["mount", "mount.fuse", "mount.fuseblk"];

/// Mounts a keelfs pool on behalf of mount(8)
#[derive(Parser)]
#[command(name = "mount.keelfs", version, after_help = "Example:\n  mount -t keelfs /mnt/d1 /pool")]
struct Helper {
    /// DISK[:DISK...]; any one member names the pool
    source: OsString,
    /// The mountpoint
    pool: OsString,
    /// Mount options; `keelfs mount --help` lists them
    #[arg(short)]
    options: Vec<OsString>,
    /// Skip unknown options
    #[arg(short)]
    sloppy: bool,
    /// Do not really mount
    #[arg(short)]
    fake: bool,
    /// Mount in this mount namespace
    #[arg(short = 'N')]
    namespace: Option<OsString>,
    /// Ignored
    #[arg(short = 'n')]
    _no_mtab: bool,
    /// Ignored
    #[arg(short = 'v')]
    _verbose: bool,
    /// Ignored
    #[arg(short = 't', value_name = "TYPE")]
    _type: Option<OsString>,
}

/// The ordinary command line that `arguments` stand for, or none if they ask for nothing to be done.
pub fn translate(arguments: Vec<OsString>) -> Option<Vec<OsString>> {
    if !is_from_mount(&arguments) {
        return Some(arguments);
    }
    let helper = Helper::parse_from(arguments);
    let mut command = vec!["keelfs".into(), "mount".into(), "--helper".into()];
    command.extend(helper.namespace.into_iter().flat_map(|namespace| ["--namespace".into(), namespace]));
    command.extend(helper.sloppy.then(|| "--sloppy".into()));
    command.extend(helper.options.into_iter().flat_map(|list| ["-o".into(), list]));
    command.extend(["--".into(), helper.source, helper.pool]);
    (!helper.fake).then_some(command)
}

/// mount(8) runs `mount.keelfs ...`, and mount.fuse3 runs `keelfs SOURCE POOL -o OPTS`. A mistyped command is neither.
fn is_from_mount(arguments: &[OsString]) -> bool {
    match arguments {
        [program, ..]
            if Path::new(program).file_stem().is_some_and(|stem| HELPERS.iter().any(|helper| stem == *helper)) =>
        {
            true
        }
        [_, first, _, rest @ ..] => {
            let is_ours = first.as_bytes().starts_with(b"-") || Cli::command().find_subcommand(first).is_some();
            !is_ours && (first.as_bytes().contains(&b'/') || rest.first().is_some_and(|flag| flag == "-o"))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> Option<String> {
        let words = translate(line.split(' ').map(OsString::from).collect())?;
        words.join(" ".as_ref()).into_string().ok()
    }

    #[test]
    fn calls_from_mount_become_the_mount_command() {
        for (call, command) in [
            ("/sbin/mount.keelfs /d1:/d2 /pool -snv -o rw", "keelfs mount --helper --sloppy -o rw -- /d1:/d2 /pool"),
            ("mount.fuse.keelfs /d1 /pool -t fuse.keelfs", "keelfs mount --helper -- /d1 /pool"),
            ("keelfs d1 /pool -o dev,suid", "keelfs mount --helper -o dev,suid -- d1 /pool"),
        ] {
            assert_eq!(translated(call).unwrap(), command);
        }
        assert_eq!(translated("mount.keelfs /d1 /pool -f"), None);
    }

    #[test]
    fn commands_and_typos_are_left_alone() {
        for line in ["keelfs status /pool", "keelfs statsu /pool", "keelfs mount /d1 -o ro /pool", "keelfs"] {
            assert_eq!(translated(line).unwrap(), line);
        }
    }
}

//! What users of Slurm, Nomad, Docker and kubectl type, and what to type here instead.
//!
//! These are hints and not aliases, because the meanings differ in their details.

use std::ffi::OsString;

use allot_model::Invalid;
use clap::error::{ContextKind, ErrorKind};

/// The command before the word, the words that other tools use there, and ours.
const COMMANDS: &[(&str, &str, &str)] = &[
    ("", "nodes node sinfo hosts machines workers", "`allot agents` lists the machines"),
    ("", "ps squeue qstat bjobs", "`allot queue` lists what waits and runs"),
    ("", "jobs list ls", "use `allot queue` or `allot job list`"),
    ("", "get", "use `allot queue`, `allot job list`, `allot tasks` or `allot agents`"),
    ("", "submit sbatch qsub bsub batch", SUBMIT),
    ("", "apply create deploy start up", "use `allot job run FILE`"),
    ("", "srun", "use `allot run -- COMMAND`"),
    ("", "salloc shell ssh", "use `allot run -t -- bash`, or `allot exec -t TASK -- bash`"),
    ("", "cancel scancel stop qdel bkill down", STOP),
    ("", "delete rm remove", "use `allot job remove NAME`"),
    ("", "pods pod alloc allocs task", "use `allot tasks`, or `allot tasks TASK` for one"),
    ("", "describe inspect show scontrol", DESCRIBE),
    ("", "sacct seff", "use `allot history`, or `allot history --job NAME`"),
    ("", "sreport", "use `allot usage`"),
    ("", "sstat stats", "use `allot top`"),
    ("", "sshare sacctmgr namespace quota", "use `allot roles` and `allot role set`"),
    ("", "sprio why", "use `allot explain NAME`"),
    ("", "info cluster-info", "use `allot status`"),
    ("", "version", "use `allot --version`"),
    ("", "whoami", "use `allot token whoami`"),
    ("", "drain cordon uncordon", "use `allot agent drain`, `cordon` or `activate`"),
    ("", "scale", "use `allot job scale NAME COUNT`"),
    ("", "restart rollout", "use `allot job restart NAME` or `allot job rollback NAME`"),
    ("job", "cancel kill abort", "use `allot job stop NAME`, which kills its tasks"),
    ("job", "delete del rm purge destroy", "use `allot job remove NAME`"),
    ("job", "submit create apply start add update", "use `allot job run FILE`"),
    ("job", "ls ps", "use `allot job list`"),
    ("job", "describe info get", "use `allot job status NAME`"),
    ("job", "inspect cat", "use `allot job show NAME`"),
    ("job", "validate check diff", "use `allot job plan FILE`"),
    ("job", "revert undo", "use `allot job rollback NAME`"),
    ("job", "retry rerun resume requeue periodic", "use `allot job restart NAME`"),
    ("job", "allocs tasks", "use `allot tasks --job NAME`"),
    ("job", "history", "use `allot history --job NAME`"),
    ("agent", "list ls status", "use `allot agents`"),
    ("agent", "uncordon resume undrain", "use `allot agent activate HOSTNAME`"),
    ("role", "list ls", "use `allot roles`"),
    ("framework", "list ls", "use `allot frameworks`"),
    ("secret", "create add put", "use `allot secret set NAME`"),
    ("secret", "delete rm", "use `allot secret remove NAME`"),
    ("secret", "ls", "use `allot secret list`"),
    ("volume", "delete rm", "use `allot volume remove NAME`"),
    ("volume", "ls", "use `allot volume list`"),
    ("token", "delete rm remove", "use `allot token revoke ID`"),
    ("token", "ls", "use `allot token list`"),
    ("person", "list ls show", "`allot token list` shows each person's tokens"),
    ("person", "remove rm delete", REMOVE_PERSON),
    ("person", "create new", "use `allot person add NAME`"),
];
const SUBMIT: &str = "use `allot run --detach -- COMMAND`, or `allot job run FILE` for a job file";
const STOP: &str = "use `allot job stop NAME` for a job, `allot framework teardown NAME` for a \
                    run, or `allot kill TASK`";
const REMOVE_PERSON: &str = "use `allot principal shut-out NAME`, which also stops their work, or \
                             `allot token revoke ID` for one token";
const DESCRIBE: &str = "use `allot job status NAME`, `allot tasks TASK` or `allot agents --wide`";

/// Flags of `sbatch` and `srun`, then our flag and our key in a job file.
const SLURM_OPTIONS: &[(&str, &str, &str)] = &[
    ("--time -t", "--time-limit", "time_limit"),
    ("--array -a", "-n COUNT or --indices", "count or indices"),
    ("--ntasks -n --nodes -N", "-n COUNT", "count"),
    ("--cpus-per-task -c", "--cpus", "cpus"),
    ("--mem --mem-per-cpu --mem-per-gpu", "--mem", "mem"),
    ("--gres --gpus -G --gpus-per-task --gpus-per-node", "--gpus", "gpus"),
    ("--tmp", "--disk", "disk"),
    ("--job-name -J", "--name", "name"),
    ("--output -o --error -e", "--output", "output"),
    ("--chdir -D", "--cwd", "cwd"),
    ("--account -A --qos", "--role", "role"),
    ("--partition -p --constraint -C --nodelist -w --exclude -x", "--constraint", "constraints"),
    ("--export", "--env", "[env]"),
    ("--requeue", "--retries", "retries"),
    ("--nice", "--priority", "priority"),
    ("--dependency -d", "`after` in a job file", "after"),
    ("--mail-type --mail-user", "[on_failure] in a job file", "[on_failure]"),
];

/// The command, other tools' flags for it, and ours. These come before [`SLURM_OPTIONS`].
const FLAGS: &[(&str, &str, &str)] = &[
    ("run", "--memory -m", "use --mem"),
    ("run", "--timeout --walltime", "use --time-limit"),
    ("run", "--replicas", "use -n COUNT"),
    ("run", "--workdir", "use --cwd"),
    ("run", "-w", "use --cwd for a directory, or --constraint hostname=NAME for a machine"),
    ("run", "-p --publish", "use --ports N for ports, or --constraint in place of a partition"),
    ("run", "-v", "use --volume NAME:PATH, or --mount HOSTPATH:PATH"),
    ("run", "-u", "use --user"),
    ("run", "--restart", "use --retries"),
    ("run", "--pty", "use -t"),
    ("run", "--rm", "leave it out, since sandboxes are cleaned up for you"),
    ("run", "--wrap", "write the command after --, as in -- sh -c 'COMMAND'"),
    ("queue", "--me", "use --mine"),
    ("queue", "--user -u", "use `allot queue | grep -w NAME` for anyone's, or --mine for your own"),
    ("tasks", "--mine --me --user -u", "use --job NAME, or `allot history --principal NAME`"),
    ("history", "--mine --me --user -u", "use --principal NAME"),
    ("job list", "--mine --me", "`allot queue --mine` lists your jobs that wait or run"),
];

/// Our flag and our job-file key for a flag of Slurm's.
pub fn for_slurm_flag(flag: &str) -> Option<(&'static str, &'static str)> {
    let found = SLURM_OPTIONS.iter().find(|it| has_word(it.0, flag));
    found.map(|&(_, flag, key)| (flag, key))
}

fn has_word(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

fn look_up(table: &[(&str, &str, &str)], command: &str, word: &str) -> Option<String> {
    table.iter().find(|it| it.0 == command && has_word(it.1, word)).map(|it| it.2.into())
}

/// The error to give in place of clap's, if that is about another tool's word. `args` leaves out the
/// program's name.
pub fn hint(
    program: &clap::Command,
    args: impl IntoIterator<Item = OsString>,
    error: &clap::Error,
) -> Option<Invalid> {
    let is_flag = match error.kind() {
        ErrorKind::InvalidSubcommand => false,
        ErrorKind::UnknownArgument => true,
        _ => return None,
    };
    let context = if is_flag { ContextKind::InvalidArg } else { ContextKind::InvalidSubcommand };
    let word = error.get(context)?.to_string();
    let mut path = Vec::new();
    let mut parent = program;
    for arg in args.into_iter().take_while(|it| *it != *word) {
        if let Some(found) = parent.find_subcommand(arg) {
            path.push(found.get_name());
            parent = found;
        }
    }
    let command = &*path.join(" ");
    let message = if is_flag {
        let from_slurm = || for_slurm_flag(&word).filter(|_| command == "run");
        let ours = look_up(FLAGS, command, &word)
            .or_else(|| from_slurm().map(|(flag, _)| format!("use {flag}")))?;
        format!("`allot {command}` has no flag {word}; {ours}")
    } else {
        let ours = look_up(COMMANDS, command, &word)?;
        format!("there is no command `{}`; {ours}", format!("{command} {word}").trim_start())
    };
    Some(Invalid::new(message))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::Cli;
    use super::*;

    fn hint_for(line: &str) -> Option<String> {
        let words = || line.split_whitespace().map(OsString::from);
        let all = std::iter::once(OsString::from("allot")).chain(words());
        let error = Cli::command().try_get_matches_from(all).unwrap_err();
        hint(&Cli::command(), words(), &error).map(|it| it.to_string())
    }

    #[test]
    fn another_tools_word_gets_ours() {
        for (line, ours) in [
            ("nodes", "there is no command `nodes`; `allot agents` lists the machines"),
            ("--master m:1 get job web", "`allot job list`"),
            ("job cancel web", "there is no command `job cancel`; use `allot job stop NAME`"),
            ("run --time=01:30:00 -- true", "`allot run` has no flag --time; use --time-limit"),
            ("run --cpus 2 --gres gpu:1 -- true", "use --gpus"),
            ("run -c4 true", "use --cpus"),
            ("queue -u alice", "grep -w NAME"),
            ("queue --me", "use --mine"),
            ("tasks --mine", "`allot history --principal NAME`"),
            ("job list --mine", "`allot job list` has no flag --mine; `allot queue --mine`"),
            ("person list", "`allot token list`"),
            ("person remove bob", "`allot principal shut-out NAME`"),
        ] {
            assert!(hint_for(line).is_some_and(|it| it.contains(ours)), "{:?}", hint_for(line));
        }
        for line in ["stauts", "volume cancel", "tasks --time 1h"] {
            assert_eq!(hint_for(line), None);
        }
    }

    #[test]
    fn no_hint_is_for_a_command_that_exists() {
        let program = Cli::command();
        for (command, words, _) in COMMANDS {
            let parent = program.find_subcommand(command).unwrap_or(&program);
            assert!(command.is_empty() || parent.get_name() == *command, "{command}");
            for word in words.split(' ') {
                assert!(parent.find_subcommand(word).is_none(), "{command} {word}");
            }
        }
    }
}

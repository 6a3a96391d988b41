//! Warns of mistakes in a task's command and scripts, which would otherwise fail obscurely on an
//! agent.
//!
//! These are guesses from the files on this machine, so none of them refuses the task.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allot_model::display::command_line;
use allot_model::{TaskTemplate, units};
use parking_lot::Mutex;

use super::TaskOptions;
use super::files::{inside, may_contain};
use crate::client::synonyms::for_slurm_flag;
use crate::failure::escaped;

/// Only this much of the start of a script is examined.
const HEAD_BYTES: u64 = 64 << 10;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
/// Other programs that run a script, without the version in their names.
const INTERPRETERS: [&str; 14] = [
    "python",
    "pypy",
    "uv",
    "torchrun",
    "accelerate",
    "Rscript",
    "julia",
    "node",
    "perl",
    "ruby",
    "php",
    "lua",
    "java",
    "source",
];
/// Programs that run the command in their arguments.
const WRAPPERS: [&str; 18] = [
    "env",
    "exec",
    "time",
    "timeout",
    "nice",
    "ionice",
    "nohup",
    "stdbuf",
    "taskset",
    "numactl",
    "srun",
    "mpirun",
    "mpiexec",
    "conda",
    "micromamba",
    "poetry",
    "pixi",
    "xvfb-run",
];
const SHELL_EXTENSIONS: [&str; 4] = ["sh", "bash", "sbatch", "slurm"];
const OTHER_EXTENSIONS: [&str; 10] = ["py", "R", "r", "jl", "js", "pl", "rb", "php", "lua", "jar"];
/// After one of these in a line for the shell, a path may name a file that the task made itself.
const CHANGE_THE_FILES: [&str; 11] =
    ["cd", "pushd", "git", "cp", "mv", "ln", "tar", "unzip", "curl", "wget", "rsync"];

/// A job file has a task for each step, and they often share a script.
static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// How the user gave the options, and so how a hint names them.
#[derive(Clone, Copy, PartialEq)]
pub enum Given {
    AsFlags,
    InJobFile,
}

/// How a command uses a file.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Program,
    ShellScript,
    OtherScript,
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn has_extension(path: &str, extensions: &[&str]) -> bool {
    base_name(path).rsplit_once('.').is_some_and(|(_, it)| extensions.contains(&it))
}

fn is_script(path: &str) -> bool {
    has_extension(path, &SHELL_EXTENSIONS) || has_extension(path, &OTHER_EXTENSIONS)
}

fn is_shell(program: &str) -> bool {
    SHELLS.contains(&base_name(program))
}

fn is_interpreter(program: &str) -> bool {
    let name = base_name(program);
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    is_shell(name) || INTERPRETERS.contains(&name) || INTERPRETERS.contains(&unversioned)
}

/// The line in `sh -c LINE`.
fn shell_line(argv: &[String]) -> Option<&str> {
    match argv {
        [shell, flag, line, ..] if is_shell(shell) && matches!(&**flag, "-c" | "-ec" | "-lc") => {
            Some(line)
        }
        _ => None,
    }
}

/// The words of each simple command, as far as they can be told without a shell.
fn commands(argv: &[String]) -> Vec<Vec<&str>> {
    let Some(line) = shell_line(argv) else { return vec![argv.iter().map(|it| &**it).collect()] };
    let mut commands = Vec::new();
    for text in line.split([';', '&', '|', '\n']).filter(|it| !it.trim_start().starts_with('#')) {
        let words = Vec::from_iter(text.split_whitespace().map(|it| it.trim_matches(['"', '\''])));
        if words.iter().any(|it| CHANGE_THE_FILES.contains(it)) {
            break;
        }
        commands.push(words);
        if text.contains('>') {
            break;
        }
    }
    commands
}

/// A command's program, and the script that it gives to an interpreter.
fn files_run<'a>(words: &[&'a str]) -> impl Iterator<Item = (&'a str, Use)> + use<'a> {
    let program = words.iter().find(|it| !it.contains('='));
    let runs_script =
        program.is_some_and(|it| is_interpreter(it) || WRAPPERS.contains(&base_name(it)));
    let script = words.iter().position(|it| runs_script && is_interpreter(it)).and_then(|at| {
        let is_code = |word: &&&str| matches!(**word, "-c" | "-m" | ">");
        let mut after = words[at + 1..].iter().take_while(|it| !is_code(it));
        let first = after.clone().next().filter(|it| at == 0 && !it.starts_with('-'));
        let &script = after.find(|it| is_script(it)).or(first)?;
        Some((script, if is_shell(words[at]) { Use::ShellScript } else { Use::OtherScript }))
    });
    words.first().map(|&program| (program, Use::Program)).into_iter().chain(script)
}

/// The start of a text file. A pipe is not opened, because that would block.
fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    let file = fs::File::open(Some(path).filter(|it| it.is_file())?).ok()?;
    file.take(HEAD_BYTES).read_to_end(&mut bytes).ok()?;
    (!bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// Python and most other interpreters accept CRLF. Shells do not, and neither does the kernel in a
/// `#!` line.
fn line_endings(name: &str, text: &str, used_as: Option<Use>) -> Option<String> {
    let first_line = text.split('\n').next().unwrap_or_default();
    let interpreter = first_line.strip_prefix("#!");
    let is_for_shell = used_as == Some(Use::ShellScript)
        || has_extension(name, &SHELL_EXTENSIONS)
        || interpreter.is_some_and(|it| it.split_whitespace().any(is_shell));
    let cannot_start =
        used_as == Some(Use::Program) && interpreter.is_some_and(|it| it.ends_with('\r'));
    (cannot_start || (is_for_shell && text.contains("\r\n"))).then(|| {
        format!(
            "{name} has Windows line endings (CRLF), so it will not run as written; convert it \
             with: sed -i 's/\\r$//' {}",
            command_line(&[name.into()])
        )
    })
}

fn sbatch_lines(name: &str, text: &str, given: Given) -> Option<String> {
    let mut lines = text.lines().filter_map(|it| it.strip_prefix("#SBATCH")).peekable();
    lines.peek()?;
    let words = lines.flat_map(|it| it.split_whitespace().take_while(|it| !it.starts_with('#')));
    let mut replacements = Vec::new();
    for word in words.filter(|it| it.starts_with('-')) {
        // A value may follow a short flag directly, as in `-c4`.
        let flag = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) };
        let Some((theirs, (flag, key))) = flag.and_then(|it| Some((it, for_slurm_flag(it)?)))
        else {
            continue;
        };
        let ours = if given == Given::AsFlags { flag } else { key };
        let text = if ours == theirs { ours.into() } else { format!("{ours} for {theirs}") };
        if !replacements.contains(&text) {
            replacements.push(text);
        }
    }
    let remedy = if replacements.is_empty() { "" } else { "; use " };
    Some(format!("the #SBATCH lines in {name} are ignored{remedy}{}", replacements.join(", ")))
}

struct Task<'a> {
    template: &'a TaskTemplate,
    /// The paths of `--file`, which start at `directory`.
    sent: &'a [String],
    directory: &'a Path,
    given: Given,
}

impl Task<'_> {
    /// Where on this machine the file is that the task will find at `path`.
    fn original(&self, path: &str) -> Option<PathBuf> {
        let TaskTemplate { command, image, files, .. } = self.template;
        let cwd = Path::new(command.cwd.as_deref().unwrap_or("."));
        let in_task = cwd.join(path);
        if in_task.is_absolute() {
            // With `--local`, or on shared storage.
            return image.is_none().then_some(in_task);
        }
        let path = inside(in_task.to_str()?)?;
        // A file from outside the directory is sent by its name.
        let from_outside = self.sent.iter().filter(|it| inside(it).is_none()).find_map(|sent| {
            let sent = self.directory.join(sent);
            let rest = Path::new(&path).strip_prefix(sent.file_name()?).ok()?;
            Some(sent.iter().chain(rest).collect())
        });
        let sent = files.iter().filter(|it| it.stored().is_some() || !it.content().is_empty());
        let is_sent = may_contain(&Vec::from_iter(sent.cloned()), &path);
        from_outside.or_else(|| is_sent.then(|| self.directory.join(&path)))
    }

    fn not_sent(&self, path: &str, used_as: Use) -> Option<String> {
        let TaskTemplate { command, image, files, mounts, .. } = self.template;
        let plain = inside(path)?;
        let is_mounted = |at: &str| inside(at).is_some_and(|at| Path::new(&plain).starts_with(at));
        if command.cwd.is_some()
            || image.is_some()
            || mounts.iter().any(|it| is_mounted(&it.path))
            || !self.directory.join(path).is_file()
        {
            return None;
        }
        if used_as == Use::Program && !path.contains('/') {
            return is_script(path).then(|| {
                format!("{path} is looked for on the agent's PATH; write ./{path} to send this one")
            });
        }
        // A program seldom works without the rest of its directory, as in `venv/bin/python`.
        let needs_directory = used_as == Use::Program || plain.contains("/bin/");
        let needed = if needs_directory { plain.split('/').next()? } else { &plain };
        let remedy = match self.given {
            Given::AsFlags => format!("--file {}", command_line(&[needed.into()])),
            Given::InJobFile => format!("{needed:?} to `files`"),
        };
        (!may_contain(files, path)).then(|| {
            format!("{path} is not sent to the task, which starts in its sandbox; add {remedy}")
        })
    }

    /// A path may have a space in it, but then its first word is no program.
    fn one_word(&self, program: &str) -> Option<String> {
        let words = Vec::from_iter(program.split(' ').filter(|it| !it.is_empty()));
        let first = *words.first().filter(|_| words.len() > 1)?;
        let is_program =
            !first.contains('/') || is_interpreter(first) || self.directory.join(first).is_file();
        (is_program && !self.directory.join(program).exists()).then(|| {
            let remedy = match self.given {
                Given::AsFlags => "leave out the quotes, or put sh -c before them".into(),
                Given::InJobFile => format!("write command = {program:?}, without the brackets"),
            };
            format!("{program:?} is one word, so it is taken as the name of a program; {remedy}")
        })
    }

    fn not_executable(&self, path: &str) -> Option<String> {
        let sets_mode = self.template.command.argv.iter().any(|it| it.contains("chmod "));
        let file = fs::metadata(self.original(path).filter(|_| !sets_mode)?).ok()?;
        (file.is_file() && file.permissions().mode() & 0o111 == 0).then(|| {
            let name = path.trim_start_matches("./");
            format!("{name} is not executable; run: chmod +x {}", command_line(&[name.into()]))
        })
    }

    fn hints(&self) -> Vec<String> {
        let argv = &self.template.command.argv;
        let program = argv.first().map_or("", String::as_str);
        let mut hints = Vec::from_iter(self.one_word(program));
        if units::parse_clock(program).is_some() {
            hints.push(format!("{program} is taken as the command; for a limit, use --time-limit"));
        }
        if shell_line(argv).unwrap_or(program).contains('\u{a0}') {
            hints
                .push("the command has a no-break space (U+00A0), which separates no words".into());
        }
        for (path, used_as) in commands(argv).iter().flat_map(|it| files_run(it)) {
            hints.extend(self.not_sent(path, used_as));
            let is_on_path = used_as == Use::Program && !path.contains('/');
            if used_as == Use::Program && !is_on_path {
                hints.extend(self.not_executable(path));
            }
            if let Some(text) = self.original(path).filter(|_| !is_on_path).and_then(|it| head(&it))
            {
                let name = path.trim_start_matches("./");
                hints.extend(line_endings(name, &text, Some(used_as)));
                hints.extend(sbatch_lines(name, &text, self.given));
            }
        }
        for path in self.sent {
            let text = head(&self.directory.join(path)).unwrap_or_default();
            hints.extend(line_endings(path.trim_start_matches("./"), &text, None));
        }
        hints
    }
}

impl TaskOptions {
    /// `template` is what these options make with this `directory`. Each warning is given once.
    pub fn warn_of_mistakes(&self, template: &TaskTemplate, directory: &Path, given: Given) {
        for hint in (Task { template, sent: &self.files, directory, given }).hints() {
            if SAID.lock().insert(hint.clone()) {
                tracing::warn!("{}", escaped(&hint));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: TaskOptions,
    }

    /// In `line`, `_` stands for a space within a word, and `HERE` for the directory.
    fn hints(line: &str, given: Given) -> Vec<String> {
        let here = tempfile::tempdir().unwrap();
        let directory = here.path();
        fs::create_dir_all(directory.join("src")).unwrap();
        for (name, text) in [
            ("train.py", "print(1)\n"),
            ("src/fit.py", "#!/usr/bin/env python3\r\nprint(1)\r\n"),
            ("dos.sh", "#!/bin/sh\r\necho\r\n"),
            ("data.csv", "a,b\r\n"),
            (
                "slurm.sh",
                "#!/bin/sh\n#SBATCH --time=1:00:00 -c4 # -J x\n#SBATCH --mem 2G\n##SBATCH -N 2\n",
            ),
        ] {
            fs::write(directory.join(name), text).unwrap();
            let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
            fs::set_permissions(directory.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        let word = |it: &str| it.replace('_', " ").replace("HERE", directory.to_str().unwrap());
        let options = Flags::parse_from(format!("run {line}").split(' ').map(word)).options;
        let template = options.template(directory).unwrap();
        let hints = Task { template: &template, sent: &options.files, directory, given }.hints();
        Vec::from_iter(BTreeSet::from_iter(hints))
    }

    #[test]
    fn each_mistake_gets_one_hint() {
        for (line, hint) in [
            ("python3 train.py", "add --file train.py"),
            ("--file src /usr/bin/python3.12 -u ./train.py data.csv", "add --file train.py"),
            ("sh -c nvidia-smi;_env_A=1_python3_train.py_>_out", "add --file train.py"),
            ("uv run train.py", "add --file train.py"),
            ("src/fit.py", "add --file src"),
            ("dos.sh", "write ./dos.sh"),
            ("./dos.sh", "dos.sh has Windows line endings"),
            ("--file dos.sh bash dos.sh", "sed -i 's/\\r$//' dos.sh"),
            ("--file dos.sh make", "dos.sh has Windows line endings"),
            ("--file src src/fit.py", "src/fit.py has Windows line endings"),
            ("--file HERE/src src/fit.py", "src/fit.py has Windows line endings"),
            ("--cwd HERE ./dos.sh", "dos.sh has Windows line endings"),
            ("./slurm.sh", "are ignored; use --time-limit for --time, --cpus for -c, --mem"),
            ("python3_train.py", "leave out the quotes"),
            ("./train.py", "chmod +x train.py"),
            ("01:30:00 true", "use --time-limit"),
            ("sh -c echo\u{a0}a", "no-break space"),
        ] {
            let hints = hints(line, Given::AsFlags);
            assert!(hints.len() == 1 && hints[0].contains(hint), "{line}: {hints:?}");
        }
        assert!(
            hints("python3 train.py", Given::InJobFile)[0].ends_with("\"train.py\" to `files`")
        );
        assert!(hints("python3_train.py", Given::InJobFile)[0].ends_with("without the brackets"));
        assert!(hints("./slurm.sh", Given::InJobFile)[0].ends_with("cpus for -c, mem for --mem"));
    }

    #[test]
    fn a_command_that_can_work_gets_none() {
        for line in [
            "--file train.py --file data.csv python3 train.py data.csv",
            "--file . python3 train.py",
            "--file src python3 src/fit.py",
            "--file src/fit.py python3 src/fit.py",
            "--cwd /srv python3 train.py",
            "--cwd HERE python3 train.py",
            "--image python python3 train.py",
            "--fetch /code.tar,unpack python3 train.py",
            "--volume code:src python3 src/fit.py",
            "python3 -c pass train.py",
            "echo train.py",
            "echo python train.py",
            "/opt/My_Tools/run",
            "--file train.py sh -c chmod_+x_train.py;_./train.py",
            "sh -c git_clone_x_.;_python3_train.py",
            "sh -c echo_pass_>train.py;_python3_train.py",
        ] {
            assert_eq!(hints(line, Given::AsFlags), [""; 0], "{line}");
        }
    }
}

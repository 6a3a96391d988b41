//! Runs the commands of the manual's three tutorials, and checks the links in every Markdown file.
//!
//! The code blocks of a tutorial are handled in order, according to their language:
//!
//! - `sh` is run in one bash session that lasts for the whole page. Every command must succeed.
//! - `sh repeat` is run until it succeeds and prints the expected output. It stands for a reader
//!   who waits a moment, so it must not change anything.
//! - `text` is output of the `sh` block before it. Each of its lines must match a line of stdout or
//!   stderr, in order. `...` matches any text, and the width of spaces is ignored.
//! - `rust` must be the whole of a file in `crates/sdk/examples`.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver};

use allot_tests::{DEADLINE, ReservedPort, Site, binary, wait_until};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// The address that the tutorials use by default. The tests replace it with a free port.
const DEFAULT_ADDRESS: &str = "127.0.0.1:5050";

/// Sets the session up. `cargo run --example NAME` runs the example that is already built.
const SHELL_PRELUDE: &str = r#"
set -E -o pipefail
trap 'result=failed' ERR
cargo() { [ "${*:1:5}" = 'run -q -p allot-sdk --example' ] && "example-$6"; }
"#;

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// What the tests need from one Markdown file.
#[derive(Default)]
struct Page {
    /// The language and the text of each code block.
    blocks: Vec<(String, String)>,
    links: Vec<String>,
    anchors: BTreeSet<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let markdown = fs::read_to_string(path).unwrap();
        let mut page = Self::default();
        let mut language = String::new();
        let mut text = String::new();
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                    language = info.to_string();
                    text.clear();
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Text(part) | Event::Code(part) => text += &part,
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push((std::mem::take(&mut language), text.clone()));
                }
                Event::End(TagEnd::Heading(_)) => {
                    page.anchors.insert(anchor_of(&text));
                }
                _ => {}
            }
        }
        page
    }
}

/// The anchor that GitHub gives a heading.
fn anchor_of(heading: &str) -> String {
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
    anchor
}

/// Whether `output` has a line for each line of `expected`, in the same order.
fn shows(output: &str, expected: &str) -> bool {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut lines = output.lines().map(squeeze);
    expected.lines().map(squeeze).all(|pattern| lines.any(|line| is_match(&line, &pattern)))
}

fn is_match(line: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once("...") else { return line == pattern };
    let Some(line) = line.strip_prefix(start) else { return false };
    (0..=line.len()).filter_map(|at| line.get(at..)).any(|tail| is_match(tail, rest))
}

/// A bash session in an empty directory, with the programs under test on its `PATH`.
struct Shell {
    bash: Child,
    input: ChildStdin,
    /// One line for each block: `ok` or `failed`.
    results: Receiver<String>,
    blocks_run: usize,
    port: ReservedPort,
    site: Site,
}

impl Shell {
    fn start(examples: &[String]) -> Self {
        let site = Site::new();
        let port = ReservedPort::reserve();
        let programs = site.root().join("bin");
        fs::create_dir(&programs).unwrap();
        for name in ["allot", "allot-master", "allot-agent"] {
            symlink(binary(name), programs.join(name)).unwrap();
        }
        for name in examples {
            symlink(binary(name), programs.join(format!("example-{name}"))).unwrap();
        }
        let mut bash = site
            .command_at("bash".into())
            // The system's Python comes first, because another user may have to run it.
            .env(
                "PATH",
                format!("{}:/usr/bin:{}", programs.display(), std::env::var("PATH").unwrap()),
            )
            .env("ALLOT_LISTEN", port.address().to_string())
            .env("ALLOT_MASTER", port.address().to_string())
            // An agent run by root refuses to start where it cannot create cgroups.
            .env("ALLOT_ISOLATION", "none")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = bash.stdin.take().unwrap();
        input.write_all(SHELL_PRELUDE.as_bytes()).unwrap();
        let lines = BufReader::new(bash.stdout.take().unwrap()).lines();
        let (sender, results) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|it| sender.send(it)));
        Self { bash, input, results, blocks_run: 0, port, site }
    }

    /// Runs one block, and returns what is wrong with its result, if anything.
    fn run(&mut self, commands: &str, expected: &str) -> Result<(), String> {
        self.blocks_run += 1;
        let script = self.site.root().join(format!("block-{}.sh", self.blocks_run));
        let log = script.with_extension("log");
        let address = self.port.address().to_string();
        fs::write(&script, commands.replace(DEFAULT_ADDRESS, &address)).unwrap();
        writeln!(self.input, "result=ok; . {script:?} >{log:?} 2>&1 </dev/null; echo $result")
            .unwrap();
        let result = self.results.recv_timeout(DEADLINE).unwrap_or_else(|error| error.to_string());
        let output = fs::read_to_string(&log).unwrap();
        let output = output.replace(&address, DEFAULT_ADDRESS);
        if result == "ok" && shows(&output, expected) {
            return Ok(());
        }
        Err(format!("{commands}\nresult: {result}\n\nexpected:\n{expected}\nprinted:\n{output}"))
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.bash.kill();
        let _ = self.bash.wait();
    }
}

/// The name of the SDK example whose source is exactly `code`.
fn example_with(code: &str) -> String {
    let examples = fs::read_dir(checkout().join("crates/sdk/examples")).unwrap();
    let mut paths = examples.map(|entry| entry.unwrap().path());
    let Some(path) = paths.find(|path| fs::read_to_string(path).is_ok_and(|it| it == code)) else {
        panic!("no file in crates/sdk/examples equals this code from the tutorial:\n{code}");
    };
    path.file_stem().unwrap().display().to_string()
}

fn follow_tutorial(reader: &str) {
    let blocks = Page::read(&checkout().join("docs").join(reader).join("tutorial.md")).blocks;
    let programs = blocks.iter().filter(|(language, _)| language == "rust");
    let examples: Vec<_> = programs.map(|(_, code)| example_with(code)).collect();
    let mut shell = Shell::start(&examples);

    let mut blocks = blocks.iter().peekable();
    while let Some((language, commands)) = blocks.next() {
        let repeats = match language.as_str() {
            "sh" => false,
            "sh repeat" => true,
            "rust" | "toml" => continue,
            other => panic!("this `{other}` block would not be checked:\n{commands}"),
        };
        let output = blocks.next_if(|(language, _)| language == "text");
        let expected = output.map_or("", |(_, text)| text);
        let start = std::time::Instant::now();
        wait_until("the block succeeds", || match shell.run(commands, expected) {
            Ok(()) => true,
            Err(_) if repeats && start.elapsed() < DEADLINE => false,
            Err(problem) => panic!("{problem}"),
        });
    }
    assert!(shell.blocks_run > 0, "the tutorial has no commands");
    wait_until("the tutorial's last step has stopped every process", || {
        shell.site.processes() == [shell.bash.id()]
    });
}

#[test]
#[ignore = "needs /usr/bin/python3 with venv"]
fn the_tutorial_for_users_works() {
    follow_tutorial("users");
}

#[test]
fn the_tutorial_for_operators_works() {
    follow_tutorial("operators");
}

#[test]
fn the_tutorial_for_framework_authors_works() {
    follow_tutorial("framework-authors");
}

#[test]
fn a_failed_command_or_different_output_fails_a_block() {
    let mut shell = Shell::start(&[]);
    assert_eq!(shell.run("echo 'a   b c'; echo x; echo d >&2", "a ... c\nd"), Ok(()));
    assert!(shell.run("false\ntrue", "").is_err());
    assert!(shell.run("false | cat", "").is_err());
    assert!(shell.run("echo ab", "a").is_err());
    assert!(shell.run("echo a; echo b", "b\na").is_err());
}

/// Every Markdown file in `directory`, apart from hidden directories and build output.
fn markdown_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let entry = entry.unwrap();
        let path = entry.path();
        let name = entry.file_name().display().to_string();
        if name.ends_with(".md") {
            files.push(path);
        } else if entry.file_type().unwrap().is_dir()
            && !(name.starts_with('.') || name == "target" || path.join("CACHEDIR.TAG").exists())
        {
            files.extend(markdown_files(&path));
        }
    }
    files
}

#[test]
fn every_link_resolves_and_every_page_of_the_manual_is_linked() {
    let checkout = checkout().canonicalize().unwrap();
    let mut problems = Vec::new();
    let mut unlinked: BTreeSet<_> = markdown_files(&checkout.join("docs")).into_iter().collect();
    for file in markdown_files(&checkout) {
        for link in Page::read(&file).links.iter().filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            let Ok(target) = target.canonicalize() else {
                problems.push(format!("{}: {link}: no such file", file.display()));
                continue;
            };
            if !anchor.is_empty() && !Page::read(&target).anchors.contains(anchor) {
                problems.push(format!("{}: {link}: no such heading", file.display()));
            }
            if target != file {
                unlinked.remove(&target);
            }
        }
    }
    problems.extend(unlinked.iter().map(|file| format!("nothing links to {}", file.display())));
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

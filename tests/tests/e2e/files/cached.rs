//! Which downloads an agent keeps, and for whom.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use allot_model::{File, Source, TaskSpec};

use super::{SHA256_OF_ABC, serve, with};
use crate::rig::{Rig, script};

/// Serves one file, under paths that differ in their validators.
pub struct Server {
    port: u16,
    /// The file, and how often it has been sent.
    state: Arc<Mutex<(&'static str, usize)>>,
}

impl Server {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(("abc", 0)));
        let shared = state.clone();
        let port = serve(move |mut stream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let head = head.join("\n").to_lowercase();
            let mut state = shared.lock().unwrap();
            let text = state.0;
            // The replacement is the older file.
            let year = if text == "abc" { 2024 } else { 2018 };
            let validator = match head.split(' ').nth(1) {
                Some("/etag") => format!("ETag: \"{text}\"\r\n"),
                Some("/private") => format!("ETag: \"{text}\"\r\nCache-Control: no-store\r\n"),
                Some("/dated") => format!("Last-Modified: Mon, 01 Jan {year} 00:00:00 GMT\r\n"),
                _ => String::new(),
            };
            let is_current = head.contains(&format!("if-none-match: \"{text}\""));
            let status = if is_current { "304 Not Modified" } else { "200 OK" };
            let body = if is_current || head.starts_with("head") { "" } else { text };
            state.1 += usize::from(!body.is_empty());
            let headers = format!("{validator}Connection: close\r\nContent-Length: 3\r\n");
            let _ = write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n{body}");
        });
        Self { port, state }
    }

    fn replace(&self, text: &'static str) {
        self.state.lock().unwrap().0 = text;
    }

    /// The downloads since the last call.
    pub fn downloads(&self) -> usize {
        std::mem::take(&mut self.state.lock().unwrap().1)
    }

    /// A task that prints its copy of the file, and then overwrites it.
    pub fn task(&self, id: &str, path: &str) -> TaskSpec {
        let url = format!("http://127.0.0.1:{}{path}", self.port);
        let text = "cd $ALLOT_SANDBOX; cat f; echo spoilt > f";
        with(script(id, text), [File::new("f", Source::Url(url))])
    }
}

#[test]
fn a_download_with_a_checksum_is_made_once_for_each_principal() {
    let server = Server::start();
    let mut rig = Rig::new(&["--isolation", "none", "--mix-principals"]);
    rig.restart_agent();
    for principal in ["alice", "bob"] {
        rig.principal = Some(principal.parse().unwrap());
        let ids = Vec::from_iter((0..6).map(|index| format!("{principal}{index}")));
        for id in &ids {
            let mut task = server.task(id, "/plain");
            task.files[0].sha256 = Some(SHA256_OF_ABC.into());
            rig.launch(task);
        }
        for id in &ids {
            assert_eq!((rig.end_of(id).exit_code, &*rig.output(id)), (Some(0), "abc"));
        }
        assert_eq!(server.downloads(), 1, "{principal}");
    }
}

#[test]
fn a_download_with_a_validator_is_made_again_only_once_the_file_has_changed() {
    let server = Server::start();
    let mut rig = Rig::start("none");
    for (path, downloads) in [("etag", 1), ("dated", 1), ("plain", 2), ("private", 2)] {
        for text in ["abc", "xyz"] {
            server.replace(text);
            for turn in 0..2 {
                let task = server.task(&format!("{path}-{text}-{turn}"), &format!("/{path}"));
                assert_eq!(rig.run(task).1, text, "{path}");
            }
            assert_eq!(server.downloads(), downloads, "{path} {text}");
        }
    }
}

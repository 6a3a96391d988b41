//! Files on their way into a sandbox and out of it, and devices.

mod archives;
pub mod cached;
mod downloads;
pub mod servers;

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;

use allot_model::{File, Outcome, Reason, Source, TaskSpec};
use allot_proto::v1::file_info::Kind;
use allot_tests::wait_for;
use tonic::Code;

use crate::rig::{Rig, script, task};

const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

fn answer(mut stream: impl Read + Write) {
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let (status, length, body) = match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("/abc") => ("200 OK", 3, "abc".into()),
        Some("/short") => ("200 OK", 9, "abc".into()),
        Some("/big") => ("200 OK", 2 << 20, "x".repeat(2 << 20)),
        Some("/moved") => ("302 Found\r\nLocation: /abc", 0, String::new()),
        Some("/loop") => ("302 Found\r\nLocation: /loop", 0, String::new()),
        _ => ("404 Not Found", 0, String::new()),
    };
    let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}");
    let _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
    let _ = stream.flush();
}

/// Returns the port. The thread ends with the test program.
fn serve(handle: impl Fn(std::net::TcpStream) + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || listener.incoming().flatten().for_each(handle));
    port
}

fn inline(path: &str, text: &str) -> File {
    File::new(path, Source::Content(text.as_bytes().into()))
}

fn with(mut task: TaskSpec, files: impl IntoIterator<Item = File>) -> TaskSpec {
    task.files.extend(files);
    task
}

#[test]
fn files_of_every_source_are_the_tasks_own_before_it_starts() {
    let (mut rig, port) = (Rig::start("none"), serve(answer));
    let pack = "mkdir d && echo packed > d/f && ln -s f d/l && tar czf a.tgz d && chmod 644 a.tgz";
    let packed = Command::new("sh").args(["-c", pack]).current_dir(rig.site.scratch()).status();
    assert!(packed.unwrap().success());
    let path = rig.site.scratch().join("a.tgz").display().to_string();
    let mut archive = File::new("in", Source::AgentPath(path));
    let mut download = File::new("abc", Source::Url(format!("http://127.0.0.1:{port}/moved")));
    let mut program = inline("bin/run", "#!/bin/sh\ncat ../abc d/l -; find .. ! -user $(id -u)");
    (archive.unpack, program.executable) = (true, true);
    download.sha256 = Some(SHA256_OF_ABC.to_uppercase());
    let mut all = with(task("all", &["../bin/run"]), [archive, download, program]);
    all.command.cwd = Some("in".into());
    let (end, output) = rig.run(all);
    assert_eq!((end.exit_code, &*output), (Some(0), "abcpacked\n"), "{end:?}");

    let slate = "ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status; env | cut -d= -f1";
    let fetched = rig.run(with(script("fetched", slate), [inline("f", "")])).1;
    assert_eq!(fetched, rig.run(script("plain", slate)).1);
    let (end, _) = rig.run(with(task("missing", &["./gone"]), [inline("f", "")]));
    assert_eq!((end.reason, end.exit_code), (Some(Reason::LaunchFailed), Some(127)));
}

#[test]
fn a_failed_fetch_names_its_cause_and_the_task_never_runs() {
    let (mut rig, port) = (Rig::start("none"), serve(answer));
    let url = |path| File::new("f", Source::Url(format!("http://127.0.0.1:{port}{path}")));
    let local = |name: &str| {
        File::new("f", Source::AgentPath(rig.site.scratch().join(name).display().to_string()))
    };
    let closed = rig.site.scratch().join("closed");
    fs::write(&closed, "").unwrap();
    fs::set_permissions(closed, Permissions::from_mode(0o000)).unwrap();
    let (mut altered, mut plain) = (inline("f", "abd"), inline("f", "abc"));
    (altered.sha256, plain.unpack) = (Some(SHA256_OF_ABC.into()), true);
    let cases = [
        (url("/none?secret"), "status 404"),
        (url("/loop"), "more than 50 redirects"),
        (url("/short"), "ended before the whole response"),
        (url("/big"), "exceed 1MiB"),
        (local("closed"), "Permission denied"),
        (local(""), "not a regular file"),
        (altered, "its SHA-256 is"),
        (plain, "not a tar"),
    ];
    for (index, (file, cause)) in cases.into_iter().enumerate() {
        let mut task = with(task(&format!("t{index}"), &["true"]), [file]);
        task.resources = "cpus:1;disk:1MiB".parse().unwrap();
        rig.launch(task);
        let end = rig.next_update(&format!("t{index}"));
        let expected = (Some(Outcome::Failed), Some(Reason::FetchFailed));
        assert_eq!((end.state.outcome(), end.reason), expected, "{end:?}");
        assert!(end.message.contains(cause) && !end.message.contains("secret"), "{end:?}");
    }
}

#[test]
fn https_needs_a_certificate_that_is_trusted() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_string()]).unwrap();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "ring is the only provider that is built")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
    let port = serve(move |stream| {
        let connection = rustls::ServerConnection::new(config.clone()).unwrap();
        answer(rustls::StreamOwned::new(connection, stream));
    });
    let mut rig = Rig::start("none");
    let file = File::new("f", Source::Url(format!("https://127.0.0.1:{port}/abc")));
    let (end, _) = rig.run(with(task("stranger", &["cat", "f"]), [file.clone()]));
    assert!(end.message.contains("certificate"), "{end:?}");

    let mut trusting =
        with(task("trusting", &["cat", "f"]), [inline("ca", &made.cert.pem()), file]);
    trusting.command.env.insert("SSL_CERT_FILE".into(), "ca".into());
    let (end, output) = rig.run(trusting);
    assert_eq!(output, "abc", "{end:?}");
}

#[test]
fn a_fetch_outlives_the_agent_and_yields_to_a_kill() {
    let mut rig = Rig::start("none");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = Source::Url(format!("http://{}/abc", listener.local_addr().unwrap()));
    let [_stuck, slow] = ["stuck", "slow"].map(|id| {
        rig.launch(with(task(id, &["cat", "f"]), [File::new("f", url.clone())]));
        wait_for("the fetcher connects", || listener.accept().ok()).0
    });
    assert!(rig.restart_agent().tasks.iter().all(|task| !task.started && !task.ended));
    rig.kill("stuck");
    assert_eq!(rig.next_update("stuck").state.outcome(), Some(Outcome::Killed));
    answer(slow);
    assert_eq!((rig.end_of("slow").exit_code, &*rig.output("slow")), (Some(0), "abc"));
}

#[test]
fn a_sandbox_is_read_in_parts_and_only_as_its_user_could() {
    let mut rig = Rig::start("none");
    let text = "head -c 1048580 /dev/zero > big; mkfifo fifo; ln -s . link; : > closed; \
                chmod 0 closed; mkdir many; cd many; seq 1000 2000 | xargs touch";
    assert_eq!(rig.run(script("t", text)).0.exit_code, Some(0));
    rig.restart_agent();
    let top = rig.read_file("t", "", 0).unwrap().entries;
    let (file, other) = (Kind::File, Kind::Other);
    assert_eq!(
        top.iter().map(|it| (&*it.name, it.kind())).collect::<Vec<_>>(),
        [
            (".tmp", Kind::Directory),
            ("big", file),
            ("closed", file),
            ("fifo", other),
            ("link", other),
            ("many", Kind::Directory)
        ]
    );
    for (path, offset, expected) in [
        ("big", 0, (1 << 20, false)),
        ("./big", 1 << 20, (4, true)),
        ("big", u64::MAX, (0, true)),
        ("many", 0, (1000, false)),
        ("many/", 1000, (1, true)),
    ] {
        let read = rig.read_file("t", path, offset).unwrap();
        assert_eq!((read.data.len() + read.entries.len(), read.last), expected, "{path} {offset}");
    }
    for (task, path, code) in [
        ("t", "closed", Code::PermissionDenied),
        ("t", "fifo", Code::FailedPrecondition),
        ("t", "link/big", Code::FailedPrecondition),
        ("t", "../t/big", Code::InvalidArgument),
        ("t", "/big", Code::InvalidArgument),
        ("t", "none", Code::NotFound),
        ("other", "", Code::NotFound),
    ] {
        assert_eq!(rig.read_file(task, path, 0).unwrap_err(), code, "{path}");
    }
}

#[test]
#[ignore = "needs root and cgroups"]
fn the_fetcher_is_in_the_tasks_cgroup_and_a_link_to_anothers_file_shows_nothing() {
    let mut rig = Rig::start("cgroups");
    let own = File::new("f", Source::AgentPath("/proc/self/cgroup".into()));
    let output = rig.run(with(task("t", &["cat", "f"]), [own])).1;
    assert!(output.contains("/t-t\n"), "{output}");

    let secret = rig.site.root().join("secret");
    fs::write(&secret, "text").unwrap();
    fs::set_permissions(&secret, Permissions::from_mode(0o640)).unwrap();
    fs::hard_link(secret, rig.data_dir.join("sandboxes/t/linked")).unwrap();
    assert_eq!(rig.read_file("t", "linked", 0).unwrap_err(), Code::PermissionDenied);
}

#[test]
fn a_task_is_told_its_devices_and_no_others() {
    let mut rig = Rig::new(&["--isolation", "none", "--resources", "gpus:12;my-fpga:{a,b}"]);
    rig.restart_agent();
    let text = "test $CUDA_DEVICE_ORDER = PCI_BUS_ID && \
                echo ${CUDA_VISIBLE_DEVICES-unset}/$ALLOT_DEVICES_GPUS/$ALLOT_DEVICES_MY_FPGA";
    let (mut some, mut none) = (script("some", text), script("none", text));
    some.resources = "cpus:1;gpus:{2,10};my-fpga:{b}".parse().unwrap();
    none.command.env.insert("CUDA_VISIBLE_DEVICES".into(), "0".into());
    assert_eq!([rig.run(some).1, rig.run(none).1], ["2,10/2,10/b\n", "//\n"]);
}

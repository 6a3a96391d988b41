//! One try of a health check. Every error is a reason, in words.

use std::ffi::CString;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::unix::pipe;

use super::Health;
use crate::host::condition::one_line;
use crate::runtime::cgroups::Group;
use crate::runtime::start;

/// Of a command's output.
const KEPT_BYTES: usize = 1024;
/// Of a response, up to the end of its final status line.
const RESPONSE_BYTES: u64 = 16 * 1024;

pub(super) struct Place {
    pub sandbox: PathBuf,
    pub group: Option<Group>,
    /// The address or name under which discovery lists the task.
    pub published: String,
    pub keeps_attributes: bool,
}

pub(super) async fn once(health: &Health, place: &Place) -> Result<(), String> {
    let limit = Duration::from_millis(health.timeout_millis);
    if health.argv.is_empty() {
        let port = health.port as u16;
        let asked = within(limit, ask(&place.published, port, health.http_path.as_deref())).await;
        return asked.map_err(|why| format!("port {port}: {why}"));
    }
    let command = command(health, place).map_err(|error| format!("cannot start it: {error}"))?;
    run(command, limit).await
}

async fn within(limit: Duration, work: impl Future<Output = io::Result<()>>) -> Result<(), String> {
    match tokio::time::timeout(limit, work).await {
        Ok(outcome) => outcome.map_err(|error| one_line(&error.to_string())),
        Err(_) => Err(format!("no answer within {limit:?}")),
    }
}

/// Tries loopback, and then the published address. Also returns the host to name in a request.
async fn connect(published: &str, port: u16) -> io::Result<(TcpStream, String)> {
    let refusal = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(stream) => return Ok((stream, "localhost".into())),
        Err(error) => error,
    };
    if let Ok(stream) = TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await {
        return Ok((stream, "localhost".into()));
    }
    let host = published.trim_matches(['[', ']']);
    let addresses = tokio::net::lookup_host((host, port)).await.into_iter().flatten();
    // What answers at another machine's address is not this task.
    for address in addresses.filter(|&address| is_local(address)).collect::<Vec<_>>() {
        if let Ok(stream) = TcpStream::connect(address).await {
            return Ok((
                stream,
                if host.contains(':') { format!("[{host}]") } else { host.into() },
            ));
        }
    }
    Err(refusal)
}

fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_ok()
}

async fn ask(published: &str, port: u16, http_path: Option<&str>) -> io::Result<()> {
    let (mut stream, host) = connect(published, port).await?;
    let Some(path) = http_path else { return Ok(()) };
    let headers = format!("Host: {host}:{port}\r\nUser-Agent: allot\r\nConnection: close\r\n");
    stream.write_all(format!("GET {path} HTTP/1.1\r\n{headers}\r\n").as_bytes()).await?;
    let mut lines = BufReader::new(stream.take(RESPONSE_BYTES)).split(b'\n');
    loop {
        let line = lines.next_segment().await?.unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        let code = line.strip_prefix("HTTP/").and_then(|it| it.split_whitespace().nth(1));
        match code.and_then(|code| code.parse().ok()) {
            // An interim response, such as 103 Early Hints, ends at an empty line.
            Some(100 | 102..=199u16) => {
                while lines.next_segment().await?.is_some_and(|it| !it.trim_ascii().is_empty()) {}
            }
            Some(200..=399) => return Ok(()),
            Some(code) => return Err(io::Error::other(format!("it answered with status {code}"))),
            None => return Err(io::Error::other("its answer is not HTTP")),
        }
    }
}

fn command(health: &Health, place: &Place) -> io::Result<Command> {
    let mut command = Command::new(&health.argv[0]);
    let env = health.env.iter().filter_map(|variable| variable.split_once('='));
    command.args(&health.argv[1..]).env_clear().envs(env).current_dir(&place.sandbox);
    let entrance = place.group.as_ref().map(Group::entrance).transpose();
    let entrance = entrance.map_err(|error| io::Error::other(error.to_string()))?;
    let cwd = health.cwd.as_deref().map(CString::new).transpose()?;
    let lists = entrance.unwrap_or_default().lists;
    start::join_task(&mut command, lists, health.user.clone(), cwd, place.keeps_attributes);
    Ok(command)
}

/// Kills what a command leaves behind, however the wait for it ends.
struct ProcessGroup(Pid);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

/// The reason is the command's output, or else how it ended.
pub(super) async fn run(mut command: Command, limit: Duration) -> Result<(), String> {
    within(limit, async move {
        let (output, inlet) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(inlet.try_clone()?).stderr(inlet).process_group(0);
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        // Starting waits for the exec, which a hung file system can hold up.
        let started = tokio::task::spawn_blocking(move || {
            let child = tokio::process::Command::from(command).spawn()?;
            let group = child.id().map(|id| ProcessGroup(Pid::from_raw(id as i32)));
            io::Result::Ok((group, child))
        });
        let (_group, mut child) = started
            .await?
            .map_err(|error| io::Error::other(format!("cannot start it: {error}")))?;
        let (status, said) = collect(&mut child, output).await?;
        match one_line(&String::from_utf8_lossy(&said)) {
            _ if status.success() => Ok(()),
            said if said.is_empty() => Err(io::Error::other(status.to_string())),
            said => Err(io::Error::other(said)),
        }
    })
    .await
}

async fn collect(
    child: &mut tokio::process::Child,
    mut output: pipe::Receiver,
) -> io::Result<(std::process::ExitStatus, Vec<u8>)> {
    let (mut said, mut buffer) = (Vec::new(), [0; 4096]);
    let mut keep = |bytes: &[u8]| said.extend(bytes.iter().take(KEPT_BYTES - said.len()));
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            Ok(count @ 1..) = output.read(&mut buffer) => keep(&buffer[..count]),
        }
    };
    // Not to the end: a process that it left may hold the pipe open.
    let count = nix::unistd::read(&output, &mut buffer).unwrap_or(0);
    keep(&buffer[..count]);
    Ok((status, said))
}

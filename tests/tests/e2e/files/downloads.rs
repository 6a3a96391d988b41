//! What servers and proxies see of a download, and what becomes of their answers.

use std::fs;
use std::process::Command;

use allot_model::{File, Reason, Source};

use super::servers::{Certificate, Protocol, serve};
use crate::rig::{Rig, task};

/// An address, variables separated by `;`, and the end of the file or a part of the error.
/// `{NAME}` stands for the port of a server.
type Case = (&'static str, &'static str, Result<&'static str, &'static str>);

const HTTP_PROXY: &str = "http_proxy=http://127.0.0.1:{proxy}";

#[rustfmt::skip]
const CASES: &[Case] = &[
    // Addresses
    ("http://127.0.0.1:{web}", "", Ok("web GET / host=127.0.0.1:{web}")),
    ("HTTP://a.localhost:{web}?q#part", "", Ok("web GET /?q host=a.localhost:{web}")),
    ("http://127.0.0.1:{web}/a/./b/../c//d?x=/../y", "", Ok("/a/c//d?x=/../y host=127.0.0.1:{web}")),
    ("http://127.0.0.1:{web}/\u{e9}%2f%zz", "", Ok("/%c3%a9%2f%zz host=127.0.0.1:{web}")),
    ("http://127.0.0.1:{web}/a[1]{b}|^\\'@+?[{|^\\}]", "", Ok("/a[1]{b}|^\\'@+?[{|^\\}] host=127.0.0.1:{web}")),
    ("http://127.0.0.1:{web}/a b", "", Err("%20")),
    ("http://127.0.0.1:99999/", "", Err("port")),
    // Logins. The first is me:p@ss.
    ("http://me:p%40ss@127.0.0.1:{web}/", "", Ok("authorization=Basic bWU6cEBzcw==")),
    ("http://token@127.0.0.1:{web}/", "", Ok("authorization=Basic dG9rZW46")),
    ("http://a%3Ab:c:%FF+@127.0.0.1:{web}/", "", Ok("authorization=Basic YTpiOmM6/ys=")),
    ("http://me:p%40ss@127.0.0.1:{web}/go?/x", "", Ok("/x host=127.0.0.1:{web} authorization=Basic bWU6cEBzcw==")),
    ("http://me:p%40ss@127.0.0.1:{web}/go?http://127.0.0.1:{web}/x", "", Ok("/x host=127.0.0.1:{web} authorization=Basic bWU6cEBzcw==")),
    ("http://me:p%40ss@127.0.0.1:{web}/go?http://127.0.0.1:{other}/x", "", Ok("other GET /x host=127.0.0.1:{other}")),
    ("http://me:p%40ss@127.0.0.1:{web}/go?//a.localhost:{web}/x", "", Ok("web GET /x host=a.localhost:{web}")),
    // Redirects
    ("http://127.0.0.1:{web}/a/b/go?../c?d", "", Ok("/a/c?d host=127.0.0.1:{web}")),
    ("http://127.0.0.1:{web}/odd", "", Ok("/a%20b/%c3%a9 host=127.0.0.1:{web}")),
    ("http://127.0.0.1:{web}/hops/50", "", Ok("arrived")),
    ("http://127.0.0.1:{web}/hops/51", "", Err("more than 50 redirects")),
    ("http://127.0.0.1:{web}/go?https://127.0.0.1:{tls}/x", "", Ok("tls GET /x host=127.0.0.1:{tls}")),
    ("http://127.0.0.1:{web}/go?file:///dev/null", "", Err("redirects to an address")),
    // Bodies
    ("http://127.0.0.1:{web}/missing", "", Err("status 404")),
    ("http://127.0.0.1:{web}/empty", "", Ok("")),
    ("http://127.0.0.1:{web}/long", "", Ok("ab")),
    ("http://127.0.0.1:{web}/until-closed", "", Ok("abc")),
    ("https://127.0.0.1:{tls}/large", "", Ok("789")),
    ("http://127.0.0.1:{web}/chunks", "", Ok("abc")),
    ("http://127.0.0.1:{web}/hints", "", Ok("abc")),
    ("http://127.0.0.1:{web}/encoded", "", Ok("as it is")),
    ("http://127.0.0.1:{web}/short", "", Err("ended before")),
    ("https://127.0.0.1:{tls}/short", "", Err("ended before")),
    ("http://127.0.0.1:{web}/reset", "", Err("ended before")),
    ("http://127.0.0.1:{web}/cut-in-chunk", "", Err("ended before")),
    ("http://127.0.0.1:{web}/cut-after-chunk", "", Err("ended before")),
    ("http://127.0.0.1:{web}/bad-chunk", "", Err("not valid HTTP")),
    ("http://127.0.0.1:{web}/silent", "", Err("without an answer")),
    ("http://127.0.0.1:{web}/no-http", "", Err("not valid HTTP")),
    // Certificates
    ("https://a.localhost:{tls}/", "", Ok("tls GET / host=a.localhost:{tls}")),
    ("https://b.localhost:{tls}/", "", Err("not valid for name")),
    ("https://127.0.0.1:{expired}/", "CURL_CA_BUNDLE=expired.pem", Err("expired")),
    ("https://127.0.0.1:{stranger}/", "", Err("UnknownIssuer")),
    // Proxies
    ("http://a.localhost:{web}/x", HTTP_PROXY, Ok("proxy GET http://a.localhost:{web}/x host=a.localhost:{web}")),
    ("http://a.localhost:{web}/", "HTTPS_PROXY=127.0.0.1:{proxy}", Ok("web GET / host=a.localhost:{web}")),
    ("https://a.localhost:{tls}/", HTTP_PROXY, Ok("tls GET / host=a.localhost:{tls}")),
    ("http://a.localhost:{web}/", "http_proxy=;ALL_PROXY=127.0.0.1:{proxy}/", Ok("proxy GET http://a.localhost:{web}/ host=a.localhost:{web}")),
    ("http://a.localhost:{web}/", "http_proxy=me:p%40ss@127.0.0.1:{proxy};all_proxy=127.0.0.1:{other}", Ok("proxy-authorization=Basic bWU6cEBzcw==")),
    ("https://a.localhost:{tls}/", "https_proxy=me:p%40ss@127.0.0.1:{proxy};HTTPS_PROXY=127.0.0.1:{strict}", Ok("proxy-authorization=Basic bWU6cEBzcw== GET / host=a.localhost:{tls}")),
    ("https://a.localhost:{tls}/", "HTTPS_PROXY=127.0.0.1:{strict}", Err("status 407")),
    ("http://a.localhost:{web}/", "http_proxy=https://127.0.0.1:{tls}", Ok("tls GET http://a.localhost:{web}/ host=a.localhost:{web}")),
    ("http://a.localhost:{web}/", "http_proxy=nonsense://127.0.0.1:{proxy}", Err("cannot use http_proxy")),
    ("http://a.localhost:{web}/", "ALL_PROXY=socks5h://me:p%40ss@127.0.0.1:{socks}", Ok("socks me:p@ss a.localhost:{web} GET / host=a.localhost:{web}")),
    ("http://127.0.0.1:{web}/", "ALL_PROXY=socks5://127.0.0.1:{socks}", Ok("socks 127.0.0.1:{web} GET / host=127.0.0.1:{web}")),
    ("http://a.localhost:{web}/go?http://127.0.0.1:{web}/", "http_proxy=me:p@127.0.0.1:{proxy};no_proxy=127.0.0.1", Ok("web GET / host=127.0.0.1:{web}")),
];

/// A host, `NO_PROXY`, and whether the host is exempt.
const EXEMPTIONS: &[(&str, &str, bool)] = &[
    ("a.localhost", "*", true),
    ("a.localhost", "x.invalid, A.localhost ,y.invalid", true),
    ("b.a.localhost", "a.localhost", true),
    ("a.localhost", ".a.localhost.", true),
    ("ba.localhost", "a.localhost", false),
    ("b.a.localhost", "*.a.localhost", false),
    ("a.localhost", "a.localhost:{web}", false),
    ("a.localhost", "127.0.0.1", false),
    ("127.0.0.1", "10.0.0.0/8, 127.0.0.0/8", true),
    ("127.0.0.1", "127.0.0.2/31", false),
    ("127.0.0.1", "0.0.1", false),
];

struct Download {
    url: String,
    env: Vec<(String, String)>,
    expected: Result<String, &'static str>,
}

/// Starts the servers, and puts their certificates into the rig's scratch directory.
fn downloads(rig: &Rig) -> Vec<Download> {
    let [trusted, stranger, expired] = [2999, 2999, 2001].map(Certificate::expiring_in);
    fs::write(rig.site.scratch().join("trusted.pem"), &trusted.pem).unwrap();
    fs::write(rig.site.scratch().join("expired.pem"), &expired.pem).unwrap();
    let ports = [
        ("web", Protocol::Http, &trusted),
        ("other", Protocol::Http, &trusted),
        ("proxy", Protocol::Http, &trusted),
        ("strict", Protocol::Http, &trusted),
        ("socks", Protocol::Socks, &trusted),
        ("tls", Protocol::Https, &trusted),
        ("stranger", Protocol::Https, &stranger),
        ("expired", Protocol::Https, &expired),
    ]
    .map(|(name, protocol, certificate)| (name, serve(name, protocol, certificate)));
    let fill = |text: &str| {
        let replace = |text: String, (name, port): &(&str, u16)| {
            text.replace(&format!("{{{name}}}"), &port.to_string())
        };
        ports.iter().fold(text.to_string(), replace)
    };
    let download = |url: &str, env: &str, expected: Result<&str, &'static str>| {
        let env = fill(&format!("CURL_CA_BUNDLE=trusted.pem;{env}"));
        let env = env.replace("BUNDLE=", &format!("BUNDLE={}/", rig.site.scratch().display()));
        let env = env.split(';').filter_map(|variable| variable.split_once('='));
        let env = env.map(|(name, value)| (name.into(), value.into())).collect();
        Download { url: fill(url), env, expected: expected.map(fill) }
    };
    let exemptions = EXEMPTIONS.iter().map(|&(host, list, is_exempt)| {
        let url = format!("http://{host}:{{web}}/");
        let seen = if is_exempt { "web GET /".into() } else { format!("proxy GET {url}") };
        let seen = format!("{seen} host={host}:{{web}}");
        download(&url, &format!("{HTTP_PROXY};NO_PROXY={list}"), Ok(&seen))
    });
    CASES
        .iter()
        .map(|&(url, env, expected)| download(url, env, expected))
        .chain(exemptions)
        .collect()
}

fn fetch(rig: &mut Rig, index: usize, download: &Download) -> Result<String, String> {
    let id = format!("t{index}");
    let mut task = task(&id, &["true"]);
    task.files.push(File::new("f", Source::Url(download.url.clone())));
    task.command.env.extend(download.env.clone());
    rig.launch(task);
    let end = rig.end_of(&id);
    if end.reason == Some(Reason::FetchFailed) {
        return Err(end.message);
    }
    Ok(fs::read_to_string(rig.data_dir.join("sandboxes").join(id).join("f")).unwrap())
}

#[test]
fn a_download_is_whole_or_fails_with_its_cause() {
    let mut rig = Rig::start("none");
    let mut wrong = Vec::new();
    for (index, download) in downloads(&rig).iter().enumerate() {
        match (fetch(&mut rig, index, download), &download.expected) {
            (Ok(file), Ok(end)) if file.ends_with(end) => {}
            (Err(why), Err(cause)) if why.contains(cause) && !why.contains("p%40ss") => {}
            (found, _) => wrong.push(format!("{} {:?}: {found:?}", download.url, download.env)),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_redirect_leads_from_https_to_http() {
    let mut rig = Rig::start("none");
    let mut download = downloads(&rig).remove(0);
    let certificate = Certificate::expiring_in(2999);
    fs::write(&download.env[0].1, &certificate.pem).unwrap();
    let port = serve("tls", Protocol::Https, &certificate);
    download.url = format!("https://127.0.0.1:{port}/go?{}", download.url);
    assert!(fetch(&mut rig, 0, &download).unwrap_err().contains("from HTTPS to HTTP"));
}

#[test]
#[ignore = "needs curl 7.86 or later"]
fn downloads_agree_with_curl() {
    let mut rig = Rig::start("none");
    let mut wrong = Vec::new();
    for (index, download) in downloads(&rig).iter().enumerate() {
        let Download { url, env, .. } = download;
        let mut curl = Command::new("curl");
        curl.args(["-q", "-fsSL", "--globoff", "--max-time", "30", url]);
        curl.args(["--proxy-cacert", &env[0].1]);
        let curl = curl.env_clear().envs(env.clone()).output().unwrap();
        let theirs = curl.status.success().then(|| String::from_utf8_lossy(&curl.stdout).into());
        let ours = fetch(&mut rig, index, download);
        if ours.clone().ok() != theirs {
            wrong.push(format!("{url} {env:?}: {ours:?}, and curl: {curl:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

//! Compares Allot's trees with umoci's, and pulls what skopeo writes from Docker's registry.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use allot_tests::images::{Compression, EntryType, Image, Layer, tool};
use allot_tests::{Cluster, Process, ReservedPort, Site, wait_until};

use super::{BASE, output, printing};

#[track_caller]
fn run(site: &Site, program: &str, args: &str) {
    site.start(site.command_at(tool(program)).args(args.split(' '))).wait().success();
}

/// Docker's registry on loopback. Its only login is `ci:secret`.
pub(super) struct DockerRegistry {
    port: ReservedPort,
    _process: Process,
}

impl DockerRegistry {
    pub(super) fn start(site: &Site) -> Self {
        let port = ReservedPort::reserve();
        let address = port.address();
        let scratch = site.scratch().display().to_string();
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {scratch}/data}}}}\n\
             http: {{addr: '{address}'}}\n\
             auth: {{htpasswd: {{realm: test, path: {scratch}/users}}}}\n"
        );
        fs::write(site.scratch().join("registry.yml"), config).unwrap();
        run(site, "htpasswd", "-Bbc users ci secret");
        let mut serve = site.command_at(tool("docker-registry"));
        serve.args(["serve", "registry.yml"]).env_remove("REGISTRY_AUTH_FILE");
        let _process = site.start(&mut serve);
        wait_until("the registry listens", || TcpStream::connect(address).is_ok());
        Self { port, _process }
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Runs `skopeo copy`, logged in.
    pub(super) fn copy(&self, site: &Site, args: &str) {
        let flags = "--insecure-policy copy --dest-tls-verify=false --dest-creds ci:secret";
        run(site, "skopeo", &format!("{flags} {args}"));
    }
}

/// Each pitfall has a directory of its own.
fn pitfalls() -> Image {
    let owned = |header: &mut allot_tests::images::Header| {
        header.set_uid(999);
        header.set_gid(65535);
        header.set_mtime(86_400);
    };
    let long = format!("long/{}/{}", "d".repeat(200), "é".repeat(100));
    let lower = Layer::new()
        .directory("./", 0o751)
        .directory("parents/tmp", 0o1777)
        .directory("parents/usr/bin", 0o555)
        .symlink("parents/bin", "usr/bin")
        .symlink("parents/absolute", "/parents/usr")
        .symlink("parents/dangling", "../../../parents/made/here")
        .file("whiteout/file", "1")
        .file("whiteout/directory/deep/file", "1")
        .symlink("whiteout/link", "/parents")
        .file("whiteout/remade/old", "1")
        .file("opaque/first/old", "1")
        .file("opaque/last/old", "1")
        .file("opaque/last/sub/old", "1")
        .file("links/original", "1")
        .hard_link("links/twin", "links/original")
        .file("links/replaced", "1")
        .hard_link("links/keeps-old", "links/replaced")
        .file("types/to-directory", "1")
        .file("types/to-file/inner", "1")
        .file("types/to-link/inner", "1")
        .symlink("types/link-to-directory", "/parents")
        .symlink("types/link-to-file", "/links/original")
        .pax("SCHILY.xattr.user.note", "on a\ndirectory")
        .entry(EntryType::Directory, "owners", b"", owned)
        .pax("SCHILY.xattr.user.note", "on a file")
        .entry(EntryType::Regular, "owners/file", b"1", owned)
        .pax("mtime", "1234.5")
        .file("owners/dated", "1")
        .entry(EntryType::Fifo, "owners/fifo", b"", owned)
        .entry(EntryType::Regular, "owners/closed", b"1", |it| it.set_mode(0))
        .directory("owners/shared", 0o2775)
        .file(&long, "1");
    let upper = Layer::new()
        .file("parents/tmp/file", "2")
        .file("parents/bin/program", "2")
        .file("parents/absolute/file", "2")
        .file("parents/dangling/file", "2")
        .file("../../parents/clamped", "2")
        .file("whiteout/.wh.file", "")
        .file("whiteout/.wh.directory", "")
        .file("whiteout/.wh.link", "")
        .file("whiteout/.wh.absent", "")
        .file("whiteout/own", "2")
        .file("whiteout/.wh.own", "")
        .file("whiteout/.wh.remade", "")
        .directory("whiteout/remade", 0o700)
        .file("whiteout/remade/new", "2")
        .file("opaque/first/.wh..wh..opq", "")
        .file("opaque/first/new", "2")
        .file("opaque/last/sub/new", "2")
        .file("opaque/last/.wh..wh..opq", "")
        .hard_link("links/into-lower", "/links/original")
        .file("links/replaced", "2")
        .directory("types/to-directory", 0o755)
        .file("types/to-file", "2")
        .symlink("types/to-link", "elsewhere")
        .directory("types/link-to-directory", 0o711)
        .file("types/link-to-file", "2");
    let repeated = Layer::new().file("repeated/file", "3").into_tar();
    // It lacks the end marker and the padding, as `umoci insert` writes it.
    let unfinished = &Layer::new().file("unfinished", "4").into_tar()[..513];
    BASE.clone()
        .tar_layer(&lower.into_tar(), Compression::Gzip)
        .layer(upper)
        .tar_layer(&repeated, Compression::Gzip)
        .layer(Layer::new().file(".wh.repeated", ""))
        .layer(Layer::new())
        .tar_layer(&repeated, Compression::Gzip)
        .tar_layer(unfinished, Compression::Gzip)
        .set("Cmd", ["sh", "-c", ":"])
}

/// Describes each file, and gives its time. A hard link is shown by the first name of its inode.
fn describe(root: &Path) -> BTreeMap<PathBuf, (String, (i64, i64))> {
    let mut described = BTreeMap::new();
    let mut first_names = BTreeMap::new();
    let mut unseen = std::collections::BTreeSet::from([PathBuf::new()]);
    while let Some(name) = unseen.pop_first() {
        let path = root.join(&name);
        let found = fs::symlink_metadata(&path).unwrap();
        if found.is_dir() {
            unseen
                .extend(fs::read_dir(&path).unwrap().map(|it| name.join(it.unwrap().file_name())));
        }
        let content =
            found.is_file().then(|| allot_tests::images::digest_of(&fs::read(&path).unwrap()));
        let mut note = [0; 64];
        let size = rustix::fs::lgetxattr(&path, "user.note", &mut note[..]).unwrap_or(0);
        let text = format!(
            "{:o} {}:{} {content:?} {:?} {:?} {:?}",
            found.mode(),
            found.uid(),
            found.gid(),
            fs::read_link(&path).ok(),
            String::from_utf8_lossy(&note[..size]),
            first_names.entry(found.ino()).or_insert(name.clone()),
        );
        described.insert(name, (text, (found.mtime(), found.mtime_nsec())));
    }
    described
}

/// The tree in the agent's cache that has this file.
fn tree_with(cluster: &Cluster, file: &str) -> PathBuf {
    let trees = fs::read_dir(cluster.agents[0].daemon.data_dir().join("images/trees")).unwrap();
    let mut roots = trees.map(|tree| tree.unwrap().path().join("root"));
    roots.find(|root| root.join(file).exists()).unwrap()
}

#[test]
#[ignore = "needs root, user namespaces and umoci"]
fn the_tree_equals_umocis_except_for_what_would_grant_privileges() {
    let cluster = Cluster::start();
    let archive = cluster.root().join("image.tar");
    output(&cluster, &pitfalls().write_archive(&archive));
    tar::Archive::new(fs::File::open(&archive).unwrap())
        .unpack(cluster.scratch().join("layout"))
        .unwrap();
    run(&cluster, "umoci", "raw unpack --image layout:latest umoci");
    let tree = tree_with(&cluster, "unfinished");
    let ours = describe(&tree);
    let theirs = describe(&cluster.scratch().join("umoci"));
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for (name, (text, time)) in &ours {
        let (their_text, their_time) = &theirs[name];
        assert_eq!(text, their_text, "{name:?}");
        // umoci leaves the present time on a directory that no layer lists, and on its parent.
        let is_arbitrary = their_time.0 > 1_700_000_000 && tree.join(name).is_dir();
        assert!(time == their_time || is_arbitrary, "{name:?}: {time:?}, not {their_time:?}");
    }

    let privileged = Layer::new()
        .entry(EntryType::Char, "device", b"", |_| {})
        .pax("SCHILY.xattr.user.overlay.opaque", "y")
        .pax("SCHILY.xattr.trusted.overlay.opaque", "y")
        .directory("directory", 0o755)
        .entry(EntryType::Regular, "setuid", b"", |header| {
            header.set_mode(0o6755);
            header.set_uid(100_000);
        });
    output(&cluster, &printing("").layer(privileged).write_archive(&archive));
    let root = tree_with(&cluster, "setuid");
    let setuid = fs::metadata(root.join("setuid")).unwrap();
    assert_eq!((setuid.mode() & 0o7777, setuid.uid()), (0o755, 65534));
    assert!(!fs::metadata(root.join("device")).is_ok_and(|it| it.file_type().is_char_device()));
    let mut names = [0; 256];
    let size = rustix::fs::llistxattr(root.join("directory"), &mut names[..]).unwrap();
    assert!(!String::from_utf8_lossy(&names[..size]).contains("overlay"));
}

#[test]
#[ignore = "needs root, user namespaces, skopeo and docker-registry"]
fn each_format_that_skopeo_writes_is_pulled_from_dockers_registry_or_an_archive() {
    let cluster = Cluster::start();
    let registry = DockerRegistry::start(&cluster);
    let address = registry.address();
    let scratch = cluster.scratch().display().to_string();
    fs::write(cluster.scratch().join("login"), "ci:secret").unwrap();
    cluster.allot(["secret", "set", "hub", "login"]).success();

    let copy = |args: String| registry.copy(&cluster, &args);
    let source = |text: &str| printing(text).write_archive(&cluster.root().join("source.tar"));
    copy(format!("{} docker://{address}/t:oci", source("oci")));
    copy(format!("--format v2s2 {} docker://{address}/t:docker", source("docker")));
    copy(format!("--dest-compress-format zstd {} oci:zstd:1", source("zstd")));
    copy(format!("--preserve-digests oci:zstd:1 docker://{address}/t:zstd"));
    for tag in ["oci", "docker", "zstd"] {
        let run = ["run", "--image", &format!("{address}/t:{tag}"), "--image-login", "hub"];
        assert_eq!(cluster.allot(run).success().stdout, tag);
    }
    for format in ["oci-archive", "docker-archive"] {
        let archive = format!("{format}:{scratch}/{format}.tar:app:1");
        copy(format!("{} {archive}", source(format)));
        assert_eq!(output(&cluster, &archive), format);
    }
}

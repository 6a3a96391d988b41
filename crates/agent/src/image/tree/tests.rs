//! What a layer does to a tree, for any user. An end-to-end test compares whole trees with umoci's.

use std::path::{Path, PathBuf};

use ::tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::*;
use crate::image::links::link_tree;

/// Each member is `DIRECTORY/`, `FILE=CONTENT`, `SYMLINK->TARGET` or `LINK=>TARGET`.
fn tar_of(members: &str) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for member in members.split(' ') {
        let split = |mark| member.split_once(mark);
        let (kind, name, target, content) = match (split("->"), split("=>"), split("=")) {
            (Some((name, target)), ..) => (EntryType::Symlink, name, target, ""),
            (_, Some((name, target)), _) => (EntryType::Link, name, target, ""),
            (.., Some((name, content))) => (EntryType::Regular, name, "", content),
            _ => (EntryType::Directory, member, "", ""),
        };
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4555);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Builds one tree for each layer, in `0`, `1` and so on.
fn build(site: &TempDir, layers: &[&str], limit: u64) -> Result<Vec<PathBuf>, Failure> {
    let mut roots: Vec<PathBuf> = Vec::new();
    for (index, layer) in layers.iter().enumerate() {
        let path = site.path().join(index.to_string());
        fs::create_dir(&path).unwrap();
        let root = File::open(&path).unwrap();
        let mut budget = Budget::new(limit, 0, &|| Ok(()));
        if let Some(parent) = roots.last() {
            link_tree(&File::open(parent).unwrap(), &root, &mut budget).unwrap();
        }
        apply(&root, &mut &tar_of(layer)[..], &mut budget)?;
        roots.push(path);
    }
    Ok(roots)
}

/// The files and links beneath `directory`, written as for [`tar_of`].
fn list(directory: &Path) -> Vec<String> {
    let mut all = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if let Ok(target) = fs::read_link(entry.path()) {
            all.push(format!("{name}->{}", target.display()));
        } else if let Ok(content) = fs::read_to_string(entry.path()) {
            all.push(format!("{name}={content}"));
        } else {
            all.extend(list(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    all.sort();
    all
}

#[test]
fn a_layer_replaces_and_removes_only_in_its_own_tree() {
    let lower = "a=1 b=1 d/ d/old=1 d/sub/old=1 e/old=1 f/old=1";
    let upper = "a=2 .wh.b= d/new=2 d/sub/new=2 d/.wh..wh..opq= e=2 f/new=2 .wh.f= g=>a .wh.g=";
    let site = tempfile::tempdir().unwrap();
    let roots = build(&site, &[lower, upper], u64::MAX).unwrap();
    assert_eq!(list(&roots[0]).join(" "), "a=1 b=1 d/old=1 d/sub/old=1 e/old=1 f/old=1");
    assert_eq!(list(&roots[1]).join(" "), "a=2 d/new=2 d/sub/new=2 e=2 f/new=2 g=2");
    assert_eq!(fs::metadata(roots[1].join("a")).unwrap().mode() & 0o7777, 0o555);
}

#[test]
fn no_path_leads_out_of_the_tree() {
    let site = tempfile::tempdir().unwrap();
    let outside = site.path().join("outside");
    fs::write(&outside, "kept").unwrap();
    let links = format!("up->../.. abs->{} file->../outside", site.path().display());
    let upper = "../a=1 up/b=1 abs/outside=1 file=1 up/.wh.outside= ../.wh.outside=";
    let roots = build(&site, &[&links, upper], u64::MAX).unwrap();
    assert_eq!(fs::read_to_string(&outside).unwrap(), "kept");
    assert_eq!(fs::read_dir(site.path()).unwrap().count(), 3);
    let inside = roots[1].join(outside.strip_prefix("/").unwrap());
    assert!(inside.is_file() && roots[1].join("a").is_file() && roots[1].join("b").is_file());
}

#[test]
fn a_bad_layer_is_the_images_fault() {
    let deep = format!("l->{} l/l->{0} l/l/l->{0} l/l/l/a=1", "d/".repeat(45));
    for (layer, cause) in [
        ("a=>../../etc/passwd", "links to no file"),
        ("l->/etc a=>l/passwd", "links to no file"),
        ("d/ d/.wh...=", "names no file"),
        ("l->l l/a=1", "loop"),
        ("a=1 a/b=1", "not a directory"),
        (&deep, "directories deep"),
        ("a=1 ".repeat(600).trim_end(), "--max-image-size"),
    ] {
        let failure = build(&tempfile::tempdir().unwrap(), &[layer], 1 << 20).unwrap_err();
        assert!(failure.message.contains(cause), "{layer}: {failure}");
        assert_eq!(failure.fault, Fault::Image);
    }
}

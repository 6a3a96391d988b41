//! Archives that no standard tool would make. The end-to-end tests compare the rest with those
//! tools.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use ::tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::*;

/// Each entry is a kind, a name, and a link's target or else the data. The builder's own checks
/// are bypassed.
fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (target, data) = if is_link { (text, "") } else { ("", text) };
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A file with these pax records, each of 6 to 95 bytes.
fn pax_of(records: &[&str], data: &str) -> Vec<u8> {
    let records: String = records.iter().map(|it| format!("{} {it}\n", it.len() + 4)).collect();
    tar_of(&[(EntryType::XHeader, "pax", &records), (EntryType::Regular, "stand-in", data)])
}

fn zip_of(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ::zip::ZipWriter::new(io::Cursor::new(Vec::new()));
    for (name, content) in entries {
        writer.start_file(*name, ::zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn position(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).rposition(|found| found == part).unwrap()
}

fn unpack_in(sandbox: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut archive = tempfile::tempfile().unwrap();
    archive.write_all(bytes).unwrap();
    let mut tree = Tree::open(sandbox, 1 << 20).unwrap();
    unpack(archive, ".".as_ref(), &mut tree).and_then(|()| tree.finish())
}

fn unpacked(bytes: &[u8]) -> io::Result<TempDir> {
    let sandbox = tempfile::tempdir().unwrap();
    unpack_in(sandbox.path(), bytes).map(|()| sandbox)
}

#[test]
fn no_archive_writes_outside_the_sandbox_or_opens_it_to_others() {
    use EntryType::{Char, Directory, Link, Regular, Symlink};
    let root = tempfile::tempdir().unwrap();
    let sandbox = root.path().join("sandbox");
    let outside = root.path().join("outside");
    fs::create_dir(&sandbox).unwrap();
    fs::set_permissions(&sandbox, Permissions::from_mode(0o700)).unwrap();
    fs::write(&outside, "kept").unwrap();
    let before = root.path().metadata().unwrap().mode();
    let top = root.path().to_str().unwrap();
    for (archive, cause) in [
        (tar_of(&[(Regular, "../outside", "")]), "'..'"),
        (tar_of(&[(Symlink, "up", ".."), (Regular, "up/outside", "")]), "is a link"),
        (tar_of(&[(Symlink, "top", top), (Regular, "top/outside", "")]), "is a link"),
        (tar_of(&[(Symlink, "via", "up"), (Regular, "via/outside", "")]), "is a link"),
        (tar_of(&[(Symlink, "ring", "ring"), (Regular, "ring/f", "")]), "loop of symbolic links"),
        (tar_of(&[(Link, "same", "../outside")]), "'..'"),
        (tar_of(&[(Link, "same", "up/outside")]), "is a link"),
        (tar_of(&[(Link, "same", outside.to_str().unwrap())]), "is missing"),
        (tar_of(&[(Char, "null", "")]), "is a device"),
        (zip_of(&[("../outside", b"")]), "'..'"),
        (zip_of(&[("zeros", &vec![0; 2 << 20])]), "exceed 1MiB"),
    ] {
        let error = unpack_in(&sandbox, &archive).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let harmless = tar_of(&[
        (Directory, "./", ""),
        (Symlink, "f", "../outside"),
        (Regular, "f", ""),
        (Regular, outside.to_str().unwrap(), ""),
        (Directory, "d", ""),
        (Symlink, "d", ".."),
    ]);
    unpack_in(&sandbox, &harmless).unwrap();
    assert!(sandbox.join("f").symlink_metadata().unwrap().is_file());
    assert_eq!(fs::read_to_string(&outside).unwrap(), "kept");
    assert_eq!(sandbox.metadata().unwrap().mode() & 0o777, 0o700);
    assert_eq!(root.path().metadata().unwrap().mode(), before);
}

#[test]
fn a_tar_archive_that_is_cut_anywhere_before_its_end_mark_fails() {
    let whole = pax_of(&["path=name"], "data");
    let end_mark = whole.len() - tar::BLOCK;
    for length in (0..end_mark).step_by(128) {
        assert!(unpacked(&whole[..length]).is_err(), "{length}");
    }
    assert_eq!(
        fs::read(unpacked(&whole[..end_mark]).unwrap().path().join("name")).unwrap(),
        b"data"
    );
}

#[test]
fn a_sparse_file_has_its_own_name_and_its_holes_cost_nothing() {
    let data = format!("{:\0<512}abc", "2\n1\n2\n4000000\n1\n");
    let records = ["GNU.sparse.major=1", "GNU.sparse.name=real", "GNU.sparse.realsize=5000000"];
    let file = fs::read(unpacked(&pax_of(&records, &data)).unwrap().path().join("real")).unwrap();
    assert_eq!((file.len(), &file[..4], file[4_000_000]), (5_000_000, &b"\0ab\0"[..], b'c'));

    for (record, cause) in [
        ("GNU.sparse.map=0,2", "does not match"),
        ("GNU.sparse.map=4,2,0,1", "out of order"),
        ("GNU.sparse.map=18446744073709551615,3", "passes its end"),
        ("GNU.sparse.major=2", "not GNU tar's"),
    ] {
        let error = unpacked(&pax_of(&["GNU.sparse.size=9", record], "abc")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_zip_from_windows_has_backslashes_and_its_code_page() {
    let mut archive = zip_of(&[("dir\\caf?", b"text")]);
    let name = position(&archive, b"caf?");
    archive[name + 3] = 0x82;
    let entry = position(&archive, b"PK\x01\x02");
    archive[entry + 5] = 0;
    assert_eq!(fs::read(unpacked(&archive).unwrap().path().join("dir/café")).unwrap(), b"text");
}

#[test]
fn a_zip_with_more_entries_than_it_counts_fails() {
    let mut archive = zip_of(&[("a", b""), ("b", b"")]);
    let end = position(&archive, b"PK\x05\x06");
    archive[end + 8..end + 12].copy_from_slice(&[1, 0, 1, 0]);
    assert!(unpacked(&archive).unwrap_err().to_string().contains("more entries"));
}

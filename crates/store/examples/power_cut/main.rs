//! Cuts the power of a virtual machine that is writing to a store. `.ci/power-cut` runs it.
//!
//! `power_cut host IMAGE CUTS QEMU...` boots the machine again and again. Its init runs
//! `power_cut guest DIR WORKLOAD`.

mod disk;
mod guest;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use disk::Disk;
use fastrand::Rng;

const PATIENCE: Duration = Duration::from_secs(120);
/// For what the guest acknowledged just before the cut to get through its serial port.
const LAST_WORDS: Duration = Duration::from_millis(300);

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["guest", dir, workload] => guest::run(Path::new(dir), workload),
        ["host", image, cuts, qemu @ ..] => host(Path::new(image), cuts.parse().unwrap(), qemu),
        _ => panic!("run this through .ci/power-cut"),
    }
}

/// Dropping it is `kill -9`.
struct Machine(Child);

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn host(image: &Path, cuts: u64, qemu: &[&str]) {
    let seed = std::env::var("POWER_CUT_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, mut acknowledged) = (Rng::with_seed(seed), BTreeMap::new());
    for cut in 0..cuts {
        let workload = guest::WORKLOADS[cut as usize % 2];
        let disk = boot(image, qemu, workload, &mut acknowledged, &mut rng);
        let (kept, cached) = disk.lose_cache([0.0, 0.5, 0.9][cut as usize % 3], &mut rng);
        println!(
            "cut {}: {} {workload} batches acknowledged, {kept} of {cached} unflushed blocks kept",
            cut + 1,
            acknowledged[workload]
        );
    }
    boot(image, qemu, "none", &mut acknowledged, &mut rng);
    println!("every acknowledged batch is whole after {cuts} power cuts");
}

/// Judges what the guest finds, lets it write, and kills it. Gives the disk as it was at the cut.
fn boot(
    image: &Path,
    qemu: &[&str],
    workload: &str,
    acknowledged: &mut BTreeMap<String, u64>,
    rng: &mut Rng,
) -> Disk {
    let socket_dir = tempfile::tempdir().unwrap();
    let socket = socket_dir.path().join("disk");
    let listener = UnixListener::bind(&socket).unwrap();
    let drive = format!("file=nbd+unix:///?socket={},format=raw,if=none,id=disk", socket.display());
    let mut command = Command::new(qemu[0]);
    command.args(&qemu[1..]).args(["-drive", &drive, "-device"]);
    // Not NVMe: qemu's ignores a write's demand to bypass the cache, on which ext4's journal relies.
    command.arg("virtio-blk-pci,drive=disk,logical_block_size=4096,physical_block_size=4096");
    command.arg("-append");
    command.arg(format!("console=ttyS0 loglevel=1 panic=-1 mitigations=off WORKLOAD={workload}"));
    let mut machine = Machine(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap());

    let (events, heard) = mpsc::channel();
    let (fuse, lit) = mpsc::channel();
    let (mut disk, cut) = (Disk::open(image), events.clone());
    let disk = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        // It fails only when the machine has gone, which the console shows.
        if disk.serve(&mut stream, &lit).is_ok() {
            let _ = cut.send("power cut".to_string());
        }
        // Still connected, so that the guest sees a silent disk and no error.
        (disk, stream)
    });
    let console = BufReader::new(machine.0.stdout.take().unwrap());
    thread::spawn(move || {
        let _ = console.lines().map_while(Result::ok).try_for_each(|line| events.send(line));
        events.send("machine stopped".to_string())
    });

    let commits = if workload == "small" { rng.u32(1..60) } else { rng.u32(1..6) };
    let (mut patience, mut checked, mut committed) = (PATIENCE, 0, 0);
    while let Ok(line) = heard.recv_timeout(patience) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["found", name, count] => {
                let count = count.parse().unwrap();
                let least = acknowledged.insert(name.into(), count).unwrap_or(0);
                assert!(count >= least, "{least} {name} batches were acknowledged, {count} found");
                checked += 1;
                if workload == "none" && checked == guest::WORKLOADS.len() {
                    break;
                }
            }
            ["committed", count] => {
                acknowledged.insert(workload.into(), count.parse().unwrap());
                committed += 1;
                if committed == commits {
                    fuse.send(rng.u32(..12)).unwrap();
                }
            }
            ["power", "cut"] => patience = LAST_WORDS,
            ["machine", "stopped"] => panic!("the guest stopped by itself"),
            _ => eprintln!("guest: {line}"),
        }
    }
    assert_eq!(checked, guest::WORKLOADS.len(), "the guest did not check every store");
    assert!(workload == "none" || patience == LAST_WORDS, "the guest stopped writing");
    drop(machine);
    disk.join().unwrap().0
}

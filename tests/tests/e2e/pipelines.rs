//! Jobs with steps, their notifications and their metrics, on real clusters.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};

use allot_tests::{Cluster, DEADLINE};
use serde_json::{Value, json};

/// Answers one request with each of these statuses, and passes on its first line and its body.
fn webhook(statuses: &'static [&str]) -> (String, Receiver<(String, Value)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/hooks/s3cret", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (status, stream) in statuses.iter().zip(listener.incoming()) {
            let mut stream = BufReader::new(stream.unwrap());
            let head = (&mut stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty());
            let head: Vec<_> = head.map(|it| it.to_lowercase()).collect();
            assert!(head.contains(&"content-type: application/json".into()), "{head:?}");
            let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            write!(stream.get_mut(), "HTTP/1.1 {status}\r\ncontent-length: 2\r\n\r\nok").unwrap();
            let _ = sender.send((head[0].clone(), serde_json::from_slice(&body).unwrap()));
        }
    });
    (address, requests)
}

fn metrics(cluster: &Cluster) -> String {
    let mut stream = std::net::TcpStream::connect(cluster.address()).unwrap();
    write!(stream, "GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", cluster.address()).unwrap();
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn a_nightly_reports_its_failure_and_resumes_from_the_failed_step() {
    let mut cluster = Cluster::start();
    let (address, requests) = webhook(&["503 Busy", "200 OK"]);
    let shared = cluster.scratch();
    let job = format!(
        "name = 'nightly'\nkind = 'cron'\nschedule = '30 2 1 1 *'\ncpus = 0.1\nmem = 32\n\
         env.SHARED = {shared:?}\n\
         [steps.load]\ncommand = 'echo load >> $SHARED/ran'\n\
         [steps.train]\ncount = 3\n\
         command = 'echo $ALLOT_JOB_STEP $ALLOT_TASK_INDEX | tee model; [ $ALLOT_TASK_INDEX != 1 -o -e $SHARED/mended ]'\n\
         [steps.report]\ncommand = 'echo report >> $SHARED/ran'\n\
         [on_failure]\nwebhook = '{address}'\n\
         [on_success]\ncommand = 'echo \"$ALLOT_JOB_EVENT: $ALLOT_JOB_MESSAGE\" > $SHARED/told'\n"
    );
    std::fs::write(shared.join("nightly.toml"), job).unwrap();
    let failed = cluster.allot(["job", "run", "nightly.toml", "--again", "--wait"]).failure();
    assert!(failed.stderr.contains("train: 2 of 3 succeeded, 1 failed"), "{}", failed.stderr);

    let (line, first) = requests.recv_timeout(DEADLINE).unwrap();
    assert_eq!(line, "post /hooks/s3cret http/1.1");
    let facts = ["event", "job", "run", "failed_steps"].map(|key| first[key].clone());
    assert_eq!(facts, [json!("failure"), json!("nightly"), json!(1), json!(["train"])]);
    let status = |cluster: &Cluster| cluster.json(["job", "status", "nightly"]);
    assert_eq!(requests.recv_timeout(DEADLINE).unwrap().1, first);
    cluster.wait_until("it is delivered", || status(&cluster)["pending_notifications"] == 0);
    let tasks = json!(cluster.list(["tasks"])).to_string();
    assert!(tasks.contains("503") && !tasks.contains("s3cret"), "{tasks}");

    cluster.restart_master();
    assert_eq!(status(&cluster)["state"], "failing");
    let series = "allot_job_last_run_failed{owner=\"\",name=\"nightly\",scheduled=\"true\"}";
    assert!(metrics(&cluster).contains(&format!("{series} 1")), "{}", metrics(&cluster));
    cluster.wait_until("the agent is back", || cluster.list(["agents"])[0]["state"] == "connected");
    let logs = cluster.allot(["job", "logs", "nightly", "1", "--step", "train"]).success();
    assert_eq!(logs.stdout, "train 1\n");

    std::fs::write(shared.join("mended"), "").unwrap();
    cluster.allot(["job", "restart", "nightly", "--wait"]).success();
    let read = |name: &str| std::fs::read_to_string(shared.join(name)).unwrap_or_default();
    assert_eq!(read("ran"), "load\nreport\n");
    cluster.wait_until("the success is told", || {
        read("told") == "success: run 1 of job nightly has succeeded: 3 of 3 steps succeeded\n"
    });
    assert!(metrics(&cluster).contains(&format!("{series} 0")));
    cluster.allot(["cp", "nightly:model", "models"]).success();
    assert_eq!(read("models/train/2/model"), "train 2\n");
    assert!(!shared.join("models/load").exists());
}

#[test]
fn what_job_show_prints_is_the_same_job() {
    let cluster = Cluster::with_master(&[]);
    let task = "cpus = 0.25\nmem = '1.5GiB'\ndisk = '1GiB'\ngpus = 1\nports = [8080, 9090]\n\
        time_limit = '90min'\ngrace = '1500ms'\ncpu_cap = true\nrequire = 'mem'\npriority = -2\n\
        env = { A = \"two\\nlines \\\"\\u007f\\u202e\", 'b c' = '\\' }\nlabels.team = 'é'\nuser = 'www'\n\
        constraints = ['rack in (r1, r2)']\nmax_per.hostname = 2\nspread = 'rack'\n\
        files = ['a.txt', 'src']\nfetch = 'https://example.com/a.tar,unpack,as=data'\n\
        mounts = '/srv:in:ro'\nbackoff = '2s'\noutput = '/logs/{name}-{index}.out'\n";
    let jobs = [
        "kind = 'service'\ncount = 2\ncommand = 'serve'\nmax_down = 2\nshutdown_delay = '1s'\n\
         [update]\nbatch = 2\n[health]\nhttp = '/up'\nport = 1\ninterval = '1s'",
        "kind = 'batch'\ncount = 9\nindices = '2,4-5'\ncommand = ['a', 'b c']\nretries = 2\n\
         [on_failure]\ncommand = 'mail'\nmem = 16",
        "kind = 'cron'\nschedule = '@daily'\ntime_zone = 'Europe/Berlin'\noverlap = 'queue'\n\
         missed = 'skip'\n[steps.z]\ncommand = 'z'\n[steps.a]\ncommand = 'a'\ncount = 2\n\
         [steps.m]\ncommand = 'm'\nafter = []\n[on_success]\nwebhook = 'https://example.com/'",
    ];
    let write =
        |name: &str, text: &str| std::fs::write(cluster.scratch().join(name), text).unwrap();
    std::fs::create_dir(cluster.scratch().join("src")).unwrap();
    ["a.txt", "src/b.py"].into_iter().for_each(|name| write(name, name));
    for (number, rest) in jobs.into_iter().enumerate() {
        let name = format!("j{number}");
        write("job.toml", &format!("name = '{name}'\n{task}{rest}"));
        cluster.allot(["job", "run", "job.toml"]).success();
        let shown = cluster.allot(["job", "show", &name]).success().stdout;
        write("shown.toml", &shown);
        let plan = cluster.json(["job", "plan", "shown.toml"]);
        assert_eq!((&plan["is_new"], &plan["differences"]), (&json!(false), &json!([])), "{shown}");
    }
    assert_eq!(cluster.json(["job", "show", "j2"])["steps"]["a"]["after"], json!(["z"]));
}

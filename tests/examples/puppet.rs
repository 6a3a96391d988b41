//! An executor for the end-to-end tests. A task's data is a verb and an argument, and each message
//! is sent back.

use std::path::Path;
use std::time::Duration;

use allot_sdk::{Executor, ExecutorEvent, ExecutorTask};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut executor = Executor::connect().await?;
    loop {
        match executor.next_event().await? {
            ExecutorEvent::Message { data, .. } if data == b"leave" => break,
            ExecutorEvent::Message { data, .. } => executor.send_message(data)?,
            ExecutorEvent::Task(task) => {
                println!("started {}", task.id());
                tokio::spawn(run(task));
            }
            _ => {}
        }
    }
    Ok(executor.finish().await?)
}

async fn appears(path: &str) {
    while !Path::new(path).exists() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn run(task: ExecutorTask) {
    let data = String::from_utf8_lossy(task.data()).into_owned();
    let (verb, argument) = data.split_once(' ').unwrap_or((&data, ""));
    match verb {
        "finish" => task.finish(argument),
        "wait" => task.killed().await,
        "ignore-kills" => std::future::pending().await,
        "exit" => std::process::exit(3),
        "finish-after" => {
            appears(argument).await;
            task.finish("released");
        }
        "fail-after" => {
            appears(argument).await;
            task.fail("as told");
            let _ = std::fs::write(format!("{argument}.seen"), "");
        }
        // Ends, and keeps 96 MiB until the file appears.
        "hoard" => {
            let hoard = std::hint::black_box(vec![1u8; 96 << 20]);
            task.finish("");
            appears(argument).await;
            drop(hoard);
        }
        _ => task.fail("no such verb"),
    }
}

use allot_sdk::{Event, Framework, Task};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let master = std::env::var("ALLOT_MASTER").unwrap_or("127.0.0.1:5050".into());
    let mut framework = Framework::builder("hello").connect(&master).await?;

    // `submit` declares the demand, takes an offer that fits, and asks again if a launch is dropped.
    framework.submit(Task::command(["echo", "hello"]).resources("cpus:0.1;mem:32MiB".parse()?));

    // Heartbeats and reconnection run in the background, however long this loop takes.
    while let Some(event) = framework.next_event().await? {
        if let Event::TaskEnded { id, outcome, .. } = event {
            println!("{id}: {outcome}");
        }
    }
    Ok(framework.finish().await?)
}

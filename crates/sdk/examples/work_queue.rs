//! A scheduler that places its tasks itself: it declares demand, and fills each offer from a queue.

use std::collections::VecDeque;

use allot_sdk::{Demand, DemandKey, Event, Framework, Outcome, Resources, Task};

const ITEMS: u64 = 10;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let master = std::env::var("ALLOT_MASTER").unwrap_or("127.0.0.1:5050".into());
    let mut framework = Framework::builder("work-queue").connect(&master).await?;

    let shape: Resources = "cpus:0.5;mem:32MiB".parse()?;
    let work = Task::command(["sh", "-c", "echo $((ITEM * ITEM))"]).resources(shape.clone());
    let mut queue: VecDeque<_> =
        (1..=ITEMS).map(|item| work.clone().env("ITEM", item.to_string())).collect();

    // Offers come only while there is demand. Each launch lowers it by one.
    let key: DemandKey = "items".parse()?;
    framework.declare(Demand::new(key.clone(), shape, ITEMS))?;

    let mut finished = 0;
    while let Some(event) = framework.next_event().await? {
        match event {
            Event::Offer(offer) if offer.attributes().get("pool") == Some("reserved") => {
                offer.decline_for(std::time::Duration::from_secs(3600));
            }
            Event::Offer(offer) => {
                let count = offer.slots(&key).min(queue.len());
                println!("launching {count} on {}", offer.hostname());
                offer.launch(queue.drain(..count));
            }
            // The offer was gone by then. The demand is back up, so another will come.
            Event::LaunchDropped { task, .. } => queue.push_front(task),
            Event::TaskEnded { outcome: Outcome::Finished, .. } => finished += 1,
            Event::TaskEnded { id, outcome, status, .. } => {
                println!("{id}: {outcome}: {}", status.message);
            }
            _ => {}
        }
    }
    println!("{finished} of {ITEMS} items finished");
    Ok(framework.finish().await?)
}

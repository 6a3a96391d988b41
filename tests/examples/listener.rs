//! A task for the end-to-end tests. It listens on its first port until it is killed, and fails if
//! another process does so already.

use std::net::{Ipv4Addr, TcpListener};

fn main() -> anyhow::Result<()> {
    let port: u16 = std::env::var("ALLOT_PORT0")?.parse()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    println!("listening on {port}");
    loop {
        listener.accept()?;
    }
}

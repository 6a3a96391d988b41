//! The flags that say what each task needs.

use allot_model::{ResourceName, Resources};

#[derive(clap::Args)]
pub struct ShapeArgs {
    /// Cores for each task
    #[arg(long, value_name = "N", default_value = "1", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Cpus.parse_amount(text))]
    cpus: u64,
    /// Memory for each task; a bare number is MiB
    #[arg(long, value_name = "SIZE", default_value = "512MiB", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Mem.parse_amount(text))]
    mem: u64,
    /// Sandbox space for each task
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| ResourceName::Disk.parse_amount(text))]
    disk: Option<u64>,
    /// GPUs for each task
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| ResourceName::gpus().parse_amount(text))]
    gpus: Option<u64>,
    /// How many ports each task gets
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| ResourceName::Ports.parse_amount(text))]
    ports: Option<u64>,
}

impl ShapeArgs {
    pub fn resources(&self, default_ports: u64) -> Resources {
        Resources::default()
            .with_amount(&ResourceName::Cpus, self.cpus)
            .with_amount(&ResourceName::Mem, self.mem)
            .with_amount(&ResourceName::Disk, self.disk.unwrap_or(0))
            .with_amount(&ResourceName::gpus(), self.gpus.unwrap_or(0))
            .with_amount(&ResourceName::Ports, self.ports.unwrap_or(default_ports))
    }
}

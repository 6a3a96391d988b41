//! The driver's part in images and stored content: every order passes through `Images` on its way
//! to the task table.

use allot_model::agent::{Order, Report};

use super::Driver;

impl Driver {
    pub(super) fn on_order(&mut self, order: Order) {
        let components = &mut self.components;
        let launched = match &order {
            Order::Launch(it) if it.task.image.is_some() || it.task.needs().content => {
                Some(it.task.id.clone())
            }
            _ => None,
        };
        components.images.on_order(order, &components.table, &components.launcher);
        // A read of the output may have arrived first, and must not give up on the task.
        if let Some(task) = launched.filter(|it| components.images.is_waiting(it.as_str())) {
            self.reads.wake(task.as_str(), Some(false));
        }
        self.apply_ready_orders();
    }

    pub(super) fn on_images_changed(&mut self) {
        for launch in std::mem::take(&mut self.components.images.resumed) {
            self.on_order(Order::Launch(Box::new(launch)));
        }
        if let Some(report) = self.components.images.report()
            && let Some(session) = &self.session
        {
            let _ = session.reports.send(Report::Images(report).into());
        }
        self.apply_ready_orders();
    }

    pub(super) fn apply_ready_orders(&mut self) {
        for (order, image) in std::mem::take(&mut self.components.images.ready) {
            self.apply_order(order, image);
        }
    }
}

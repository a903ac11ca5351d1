//! A thread that runs errands with the rights that its maker had, also once the maker is confined.

use std::sync::mpsc;

type Errand = Box<dyn FnOnce() + Send>;

pub struct Errands(mpsc::Sender<Errand>);

impl Errands {
    pub fn start() -> std::io::Result<Self> {
        let (errands, received) = mpsc::channel::<Errand>();
        std::thread::Builder::new().spawn(move || received.into_iter().for_each(|errand| errand()))?;
        Ok(Self(errands))
    }

    pub fn send(&self, errand: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(errand));
    }

    /// Waits for the result. `None` if the thread is gone.
    pub fn run<T: Send + 'static>(&self, errand: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (done, result) = mpsc::sync_channel::<T>(1);
        self.send(move || drop(done.send(errand())));
        result.recv().ok()
    }
}

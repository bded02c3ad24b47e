//! Serves the seeker of holders from the ledger.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use tracer_model::Update;

use super::{Pipeline, ROUND};
use crate::holder::seeker::Request;

/// The longest that a trace's end waits for holders.
const LAST_ROUND: Duration = Duration::from_secs(20);

impl Pipeline {
    pub(super) fn serve_seeker(&mut self) {
        if let Some(request) = self.seeker.as_ref().and_then(|seeker| seeker.requests.try_recv().ok()) {
            self.serve(request);
        }
    }

    fn serve(&mut self, request: Request) {
        let has_faults = self.polling.is_none();
        match request {
            Request::Specimens(quest, reply) => {
                if let Some((pid, specimens)) = self.ledger.specimens(&quest, has_faults)
                    && let Some(process) = self.job.current(pid)
                {
                    let _ = reply.send((process.to_search(pid), specimens));
                }
            }
            Request::Publish(search, quest, specimens, reply) => {
                // A block that was freed meanwhile may have been found under its next owner.
                let survivors = || self.ledger.survivors(search.pid, &quest, has_faults, &specimens);
                let is_watched = self.ending.is_none() || quest.pile.is_none();
                let holds = specimens.is_empty() || is_watched && 4 * survivors() >= 3 * specimens.len();
                if holds {
                    self.publisher.publish(Update::Search(*search));
                }
                let _ = reply.send(holds);
            }
        }
    }

    /// Lets the seeker look at the finished trace.
    pub(super) fn await_holders(&mut self) {
        let Some(seeker) = self.seeker.take() else { return };
        self.publisher.flush();
        let (deadline, mut is_told) = (Instant::now() + LAST_ROUND, false);
        while Instant::now() < deadline && !self.root.has_ended() && !self.surveyor.is_short_of_memory() {
            is_told = is_told || seeker.conclude();
            match seeker.requests.recv_timeout(ROUND) {
                Ok(request) => self.serve(request),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

//! Jobs that their caller waits for.

use crossbeam_channel::{Receiver, Sender};

use crate::{Finished, JobId, Priority, ReadPlan, Readers, Slot};

/// A job under way. Clones stand for the same job, and only one of them may wait for it.
#[derive(Clone, Debug)]
pub struct Pending {
    readers: Readers,
    /// `None` if the job never began.
    id: Option<JobId>,
    sender: Sender<Finished>,
    receiver: Receiver<Finished>,
}

impl Readers {
    /// Starts filling `slot` with the pieces of `plan`.
    pub fn start(&self, priority: Priority, plan: ReadPlan, slot: Slot) -> Pending {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let mut pending =
            Pending { readers: self.clone(), id: None, sender: sender.clone(), receiver };
        // Sending fails only if nobody wants the result any more.
        match self.submit(priority, plan, slot, move |finished| _ = sender.send(finished)) {
            Ok(id) => pending.id = Some(id),
            Err(finished) => _ = pending.sender.send(*finished),
        }
        self.dispatch();
        pending
    }

    /// Fills `slot` with the pieces of `plan`, and waits for that.
    pub fn read(&self, plan: ReadPlan, slot: Slot) -> Finished {
        self.start(Priority::Demand, plan, slot).wait()
    }
}

impl Pending {
    /// Turns the job into demand.
    pub fn promote(&self) {
        if let Some(id) = self.id {
            self.readers.promote(id);
            self.readers.dispatch();
        }
    }

    /// Starts no more reads for the job.
    pub fn cancel(&self) {
        if let Some(finished) = self.id.and_then(|id| self.readers.cancel(id)) {
            _ = self.sender.send(finished);
        }
    }

    /// Waits until the job is over.
    pub fn wait(self) -> Finished {
        self.receiver.recv().expect("this value holds a sender")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        AlignedBuf, BLOCK, Check, EmulatedDrive, Emulation, Location, Outcome, Topology, checksum,
    };

    fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|at| (at % 251) as u8).collect()
    }

    #[test]
    fn a_bad_copy_is_reported_once_and_a_copy_at_any_alignment_takes_its_place() {
        let (dir, bytes) = (tempfile::tempdir().unwrap(), pattern(3 * BLOCK));
        let copy = |volume, name: &str, offset: usize, bytes: &[u8]| {
            std::fs::write(dir.path().join(name), [&vec![9; offset], bytes].concat()).unwrap();
            Location { volume, path: dir.path().join(name).into(), offset: offset as u64 }
        };
        let copies = vec![copy(0, "zeroed", 0, &[0; 3 * BLOCK]), copy(1, "sound", 24, &bytes)];
        let mut plan = ReadPlan::new();
        let check = Check::Blocks(2 * BLOCK, bytes.chunks(2 * BLOCK).map(checksum).collect());
        let at = plan.push(bytes.len(), check, copies);
        let readers = Readers::new(&Topology::discover(&[dir.path().into(), dir.path().into()]));
        let slots = Slot::arena(plan.slot_bytes(), 5).unwrap().into_iter();
        let jobs: Vec<_> =
            slots.map(|s| readers.start(Priority::Demand, plan.clone(), s)).collect();
        let mut warnings = Vec::new();
        for finished in jobs.into_iter().map(Pending::wait) {
            assert!(finished.slot[at..][..bytes.len()] == bytes);
            warnings.extend(finished.bypassed.iter().map(ToString::to_string));
        }
        let warning = format!("{}/zeroed fails its checksum at byte 0", dir.path().display());
        assert_eq!((warnings, readers.bytes_read()), (vec![warning], 15 * BLOCK as u64));
    }

    #[test]
    fn a_drive_that_needs_many_reads_in_flight_gets_them_and_the_bytes_stay_right() {
        let mut image = AlignedBuf::new(16 << 20).unwrap();
        image.copy_from_slice(&pattern(16 << 20));
        let (image, path) = (std::sync::Arc::new(image), std::path::Path::new("image"));
        let drive = EmulatedDrive::new().each_read_paced(1e9).holding(image.clone());
        let drives = Emulation::new([drive]).unwrap();
        let readers = Readers::new(&Topology::emulate(&[path.into()], &drives).unwrap());
        let mut plan = ReadPlan::new();
        let copy = Location { volume: 0, path: path.into(), offset: 0 };
        plan.push(image.len(), Check::None, vec![copy]);
        let start = |slot| readers.start(Priority::Demand, plan.clone(), slot);
        let mut slots = Slot::arena(image.len(), 8).unwrap();
        while readers.stats()[0].1.depth == 2 {
            assert!(readers.bytes_read() < 300e9 as u64);
            let jobs: Vec<_> = slots.into_iter().map(start).collect();
            slots = jobs.into_iter().map(|job| job.wait().slot).collect();
        }
        assert!(start(Slot::new(image.len()).unwrap()).wait().slot[..] == image[..]);
    }

    #[test]
    fn a_job_of_any_size_leaves_a_hanging_drive_behind() {
        let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), pattern(3 << 20));
        std::fs::write(&file, &bytes).unwrap();
        let hanging = EmulatedDrive::new().stalling(1.0, Duration::from_secs(3600));
        let drives = Emulation::new([hanging, EmulatedDrive::new()]).unwrap();
        let readers = Readers::new(&Topology::emulate(&[file.path().into()], &drives).unwrap());
        let mut plan = ReadPlan::new();
        let copy = Location { volume: 0, path: file.path().into(), offset: 0 };
        plan.push(bytes.len(), Check::None, vec![copy]);
        let finished = readers.read(plan, Slot::new(bytes.len()).unwrap());
        assert!(matches!(finished.outcome, Outcome::Read) && finished.slot[..] == bytes);
        assert_eq!(readers.stats()[0].1.reissued, 1);
    }
}

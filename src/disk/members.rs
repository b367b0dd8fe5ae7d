//! The disks of an open pool, and durable changes to their roster.

use super::{
    Condition, Disk, FOLDER, Fault, Feature, Gathering, Label, Lane, Member, Outcome, Roster, Shared, Usage, on_all,
};
use crate::events::{Event, Kind, Level};
use crate::ids::{DiskId, Serial};
use crate::io::{self, Host, Volume};
use crate::settings::Settings;
use futures_util::future::join_all;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A serial is the epoch of the mount that made it, and then this many bits of count.
const SERIAL_BITS: u32 = 40;

pub struct Members {
    pub shared: Arc<Shared>,
    pub host: Arc<dyn Host>,
    roster: RwLock<Arc<Roster>>,
    disks: RwLock<BTreeMap<DiskId, Arc<Disk>>>,
    changing: async_lock::Mutex<()>,
    next_serial: AtomicU64,
}

impl Members {
    /// Takes over the disks that were found, and writes nothing yet.
    pub async fn assemble(shared: Arc<Shared>, host: Arc<dyn Host>, gathering: Gathering) -> Arc<Members> {
        let Gathering { mut roster, present, .. } = gathering;
        let (disks, changing, next_serial) = Default::default();
        shared.descriptor_limit.store(host.descriptor_limit(), Ordering::Relaxed);
        let members = Members { shared, host, roster: RwLock::default(), disks, changing, next_serial };
        for member in &mut roster.members {
            let found = present.get(&member.id).filter(|_| !member.offline);
            member.path = found.map_or(&member.path, |found| &found.path).clone();
            member.drives = found.map(|found| found.drives.clone()).unwrap_or_default();
            members.register(member, found.map(|found| found.folder.clone()));
        }
        members.adopt(roster);
        members.measure().await;
        Arc::new(members)
    }

    /// Notes what opening the pool has shown. It reaches the disks when the session begins, if one does.
    pub fn amend_before_session(&self, edit: impl FnOnce(&mut Roster)) {
        let mut roster = Roster::clone(&self.roster());
        edit(&mut roster);
        self.adopt(roster);
    }

    /// Has no chunk file swept until the operator has cleared each disk, since metadata has been lost.
    pub async fn keep_unlisted_files(&self) -> Outcome {
        let keep = |roster: &mut Roster| roster.members.iter_mut().for_each(|member| member.keeps_unlisted = true);
        if self.shared.read_only {
            self.amend_before_session(keep);
        } else if !self.roster().members.iter().all(|member| member.keeps_unlisted) {
            self.change(keep).await?;
        }
        Ok(())
    }

    /// Records that a daemon has the pool, which must come before any other write.
    pub async fn begin_session(&self) -> Outcome {
        if !self.roster().clean {
            let message = "the pool was not unmounted in good order, and recovers by itself";
            self.shared.events.record(Event::warning(Kind::Recovery, message));
        }
        self.change(|roster| {
            let crashed = !std::mem::take(&mut roster.clean);
            roster.members.iter_mut().for_each(|member| member.unswept |= crashed);
        })
        .await?;
        self.next_serial.store(self.roster().epoch << SERIAL_BITS, Ordering::Relaxed);
        self.measure().await;
        Ok(())
    }

    /// Makes a disk known. It is a member once the roster lists it.
    pub fn register(&self, member: &Member, folder: Option<Arc<dyn Volume>>) -> Arc<Disk> {
        let disk = Disk::new(member.id, member.path.clone(), self.shared.clone());
        disk.ledger.lock().limit = member.size;
        if let Some(folder) = folder {
            disk.attach(member.path.clone(), folder);
        }
        if member.damaged {
            disk.set_damaged();
        }
        self.disks.write().insert(member.id, disk.clone());
        disk
    }

    pub fn serial(&self) -> Serial {
        Serial(self.next_serial.fetch_add(1, Ordering::Relaxed))
    }

    /// No earlier mount has handed out this or any later one.
    pub fn first_serial(&self) -> Serial {
        Serial(self.next_serial.load(Ordering::Relaxed) >> SERIAL_BITS << SERIAL_BITS)
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.read().clone()
    }

    /// A disk that is no longer a member is simply absent.
    pub fn disk(&self, id: DiskId) -> Arc<Disk> {
        let known = self.disks.read().get(&id).cloned();
        known.unwrap_or_else(|| Disk::new(id, format!("disk {id}").into(), self.shared.clone()))
    }

    /// False for a disk that is yet to be enrolled.
    pub fn is_absent(&self, id: DiskId) -> bool {
        let known = self.disks.read().get(&id).cloned();
        known.is_some_and(|disk| disk.condition() == Condition::Absent)
    }

    pub fn disks(&self) -> Vec<Arc<Disk>> {
        self.disks.read().values().cloned().collect()
    }

    pub fn usage(&self, member: &Member) -> Usage {
        let usage = self.disk(member.id).ledger.lock().usage();
        Usage { capacity: if usage.capacity == 0 { member.capacity } else { usage.capacity }, ..usage }
    }

    /// Samples the space of every disk that answers, and once the session has begun, adjusts its ballast.
    pub async fn measure(&self) {
        let (disks, roster) = (self.disks(), self.roster());
        let is_in_session = self.next_serial.load(Ordering::Relaxed) > 0;
        let sample = async |disk: &Arc<Disk>| {
            disk.sample(is_in_session && disk.condition().is_writable() && roster.member(disk.id).is_some()).await
        };
        let responsive =
            disks.iter().filter(|disk| disk.condition() != Condition::Slow && disk.condition().is_reachable());
        join_all(responsive.map(|disk| io::either(sample(disk), disk.stalls(false))).collect::<Vec<_>>()).await;
        for sharing in self.by_filesystem() {
            for disk in &sharing {
                disk.ledger.lock().sharers = sharing.len() as u64 - 1;
            }
        }
    }

    /// The attached disks, with those that share a filesystem together.
    pub fn by_filesystem(&self) -> Vec<Vec<Arc<Disk>>> {
        let mut filesystems: BTreeMap<u64, Vec<_>> = BTreeMap::new();
        for disk in self.disks().into_iter().filter(|disk| disk.condition() != Condition::Absent) {
            let filesystem = disk.ledger.lock().filesystem();
            filesystems.entry(filesystem).or_default().push(disk);
        }
        filesystems.into_values().collect()
    }

    fn adopt(&self, roster: Roster) {
        *self.shared.settings.write() = Arc::new(Settings::with(&roster.settings));
        self.shared.disk_count.store(roster.members.len(), Ordering::Relaxed);
        self.disks().iter().for_each(|disk| disk.ledger.lock().holds_replica = roster.replicas.contains(&disk.id));
        *self.roster.write() = Arc::new(roster);
        self.shared.news.ring();
    }

    /// Whether the roster is behind what is known of the disks.
    pub fn has_news(&self) -> bool {
        let roster = self.roster();
        roster.members.iter().any(|member| {
            let disk = self.disk(member.id);
            member.damaged != disk.is_damaged() || (!member.away && !self.gets_label(member, &roster))
        })
    }

    fn gets_label(&self, member: &Member, roster: &Roster) -> bool {
        let condition = self.disk(member.id).condition();
        // The only replica gets the label even on a damaged or hung disk, since the pool cannot go on without it.
        condition.is_writable() || (condition != Condition::Absent && roster.replicas == [member.id])
    }

    /// Changes the roster, and returns once every disk that can have it does.
    pub async fn change(&self, edit: impl FnOnce(&mut Roster)) -> Outcome {
        if self.shared.read_only {
            return Err(Fault::ReadOnly);
        }
        let _changing = self.changing.lock().await;
        let old = self.roster();
        let mut roster = Roster::clone(&old);
        edit(&mut roster);
        // A disk that is left behind could later be mounted alone. A new branch of the lineage lets that be told.
        let mut branch = old.replicas.iter().any(|replica| !roster.replicas.contains(replica));
        let mut failed = Vec::new();
        loop {
            for number in 0..roster.members.len() {
                let member = &roster.members[number];
                let (disk, capacity) = (self.disk(member.id), self.usage(member).capacity);
                let away = failed.contains(&member.id) || !self.gets_label(member, &roster);
                branch |= away && !member.away;
                let member = &mut roster.members[number];
                (member.away, member.damaged, member.capacity) = (away, disk.is_damaged(), capacity);
                member.unswept |= away;
                (member.left_at, member.ahead) = (member.left_at.filter(|_| away), member.ahead && away);
            }
            if std::mem::take(&mut branch) && !roster.tentative {
                roster.lineage.push(uuid::Uuid::new_v4().as_u64_pair().0 >> 12);
                roster.tentative = true;
            }
            roster.epoch += 1;
            let failed_now = self.write_labels(&roster).await.inspect_err(|_| {
                // Some label may have landed, so this epoch is spent.
                self.adopt(Roster { epoch: roster.epoch, ..Roster::clone(&old) });
            })?;
            if !failed_now.is_empty() {
                failed.extend(failed_now);
                continue;
            }
            self.write_witness(&roster).await;
            if !std::mem::take(&mut roster.tentative) {
                self.adopt(roster);
                return Ok(());
            }
        }
    }

    /// Returns once the labels name these features. It must come before the first change that depends on one.
    pub async fn start_using(&self, features: &[Feature]) -> Outcome {
        if features.iter().all(|feature| self.roster().uses(*feature)) {
            return Ok(());
        }
        Box::pin(self.change(|roster| roster.features.extend(features.iter().map(|it| it.name().to_owned())))).await
    }

    /// Returns the disks that failed, unless all did.
    async fn write_labels(&self, roster: &Roster) -> Outcome<Vec<DiskId>> {
        let present: Vec<_> = roster.members.iter().filter(|member| !member.away).collect();
        let disks: Vec<_> = present.iter().map(|member| self.disk(member.id)).collect();
        let writes = disks.iter().zip(&present).map(|(disk, member)| {
            let label = Label { disk: member.uuid, roster: roster.clone() };
            let disk_there = disk.clone();
            (disk, disk.commit(Lane::Foreground, move |folder| disk_there.retry_on_shortage(|| label.write(folder))))
        });
        let outcomes = on_all(writes.collect()).await;
        if !outcomes.iter().any(Result::is_ok) {
            return Err(outcomes.first().and_then(|outcome| outcome.err()).unwrap_or(Fault::Absent));
        }
        let failures = disks.iter().zip(outcomes).filter_map(|(disk, outcome)| Some((disk, outcome.err()?)));
        let note = |(disk, fault): (&Arc<Disk>, Fault)| {
            if fault.blames_disk() || fault == Fault::Vanished {
                disk.set_damaged();
            }
            disk.id
        };
        Ok(failures.map(note).collect())
    }

    async fn write_witness(&self, roster: &Roster) {
        let (host, name, witness) = (self.host.clone(), roster.pool.to_string(), roster.witness());
        if let Err(error) = self.shared.workers.compute(move || host.remember(&name, &witness)).await {
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| {
                log::warn!("cannot write to the state directory ({error}); a mount will need every disk")
            });
        }
    }

    /// Removes the pool's emptied folder from a disk that the roster no longer lists, if it answers, and forgets it.
    pub async fn wipe_and_forget(&self, disk: &Arc<Disk>) {
        let wipe = disk.commit(Lane::Foreground, |folder| {
            let parent = folder.enter("..")?;
            Label::remove(folder)?;
            parent.remove_dir(FOLDER)?;
            parent.sync_dir(".")
        });
        if let Err(fault) = disk.unless_hung(wipe).await {
            disk.record(Level::Warning, Kind::Disk, &format!("was left with its {FOLDER} folder: {fault}"));
        }
        disk.detach().await;
        self.disks.write().remove(&disk.id);
    }
}

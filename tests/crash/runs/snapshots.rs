//! Which snapshots a crash may leave, and what each must hold.

use crate::support::{Check, Files, Rig, during, require};
use keelfs::meta::Origin;
use std::collections::BTreeMap;

/// A command that has not returned. A crash leaves all of it or none.
enum Pending {
    /// A restore chooses the name itself.
    Taking(Option<String>, Files),
    Deleting(Vec<String>),
}

pub struct Snapshots {
    /// Oldest first.
    names: Vec<String>,
    contents: BTreeMap<String, Files>,
    is_last_an_undo: bool,
    pending: Option<Pending>,
}

/// The `failed` files need only be there.
pub fn first_difference<'a>(one: &'a Files, other: &'a Files, failed: &[String]) -> Option<&'a String> {
    one.keys().chain(other.keys()).find(|name| match (one.get(*name), other.get(*name)) {
        (Some(one), Some(other)) => one != other && !failed.contains(name),
        _ => true,
    })
}

impl Snapshots {
    pub fn observe(rig: &Rig) -> Check<Snapshots> {
        let (list, mut contents) = (rig.pool.files.snapshots.list(), BTreeMap::new());
        let names = rig.snapshot_names();
        for (name, snapshot) in names.iter().zip(&list) {
            require!(!snapshot.is_doubtful, "snapshot {name} is in doubt");
            let files = rig.snapshot_root(name).and_then(|root| rig.files_in(root));
            contents.insert(name.clone(), during(format_args!("reading snapshot {name}"), files)?);
        }
        let is_last_an_undo = list.last().is_some_and(|last| last.origin == Origin::Restore);
        Ok(Snapshots { names, contents, is_last_an_undo, pending: None })
    }

    pub fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    pub fn files(&self, name: &str) -> &Files {
        &self.contents[name]
    }

    pub fn have(&self, file: &str) -> bool {
        self.names.iter().any(|name| self.files(name).contains_key(file))
    }

    pub fn were_used(&self) -> bool {
        !self.names.is_empty() || self.pending.is_some()
    }

    pub fn take(&mut self, name: Option<&str>, files: Files) {
        self.pending = Some(Pending::Taking(name.map(Into::into), files));
    }

    pub fn delete(&mut self, names: &[String]) {
        self.pending = Some(Pending::Deleting(names.into()));
    }

    pub fn withdraw(&mut self) {
        self.pending = None;
    }

    pub fn acknowledge(&mut self) {
        match self.pending.take() {
            Some(Pending::Taking(Some(name), files)) => {
                self.names.push(name.clone());
                self.contents.insert(name, files);
            }
            Some(Pending::Deleting(names)) => self.names.retain(|name| !names.contains(name)),
            _ => panic!("no create or delete is under way"),
        }
    }

    /// Returns whether `seen` has the snapshot that is being taken. In that one, the `failed` files may hold anything.
    pub fn allows(&self, seen: &Snapshots, failed: &[String]) -> Check<bool> {
        let (mut names, mut new) = (self.names.clone(), None);
        match &self.pending {
            _ if seen.names == names => {}
            Some(Pending::Deleting(deleted)) => names.retain(|name| !deleted.contains(name)),
            Some(Pending::Taking(name, files)) => {
                let name = name.as_ref().or(seen.names.last().filter(|_| seen.is_last_an_undo));
                names.extend(name.cloned());
                new = name.zip(Some(files));
            }
            None => {}
        }
        require!(seen.names == names, "the snapshots are {:?}, and were {:?}", seen.names, self.names);
        for (name, files) in &seen.contents {
            let differs = match new {
                Some((new, expected)) if new == name => first_difference(files, expected, failed),
                _ => first_difference(files, self.files(name), &[]),
            };
            require!(differs.is_none(), "{differs:?} has changed in snapshot {name}");
        }
        Ok(new.is_some())
    }
}

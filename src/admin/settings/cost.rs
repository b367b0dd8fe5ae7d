//! What a new number of copies would cost: the files that it reaches, the room, and the risk.

use crate::disk::Outcome;
use crate::file::Attributes;
use crate::ids::Ino;
use crate::meta::{Body, Kind, LISTINGS};
use crate::pool::Pool;
use crate::report::Cost;
use crate::units::show_size;
use std::collections::HashMap;

/// Adds up the files below one directory.
pub struct Estimate {
    copies: u8,
    /// The most that anything counted had before.
    most_before: u8,
    cost: Cost,
    /// For each file with several names, how many of them have been met, and how many it has.
    links: HashMap<Ino, (u32, u32)>,
    has_clones: bool,
}

impl Estimate {
    pub fn new(before: u8, copies: u8) -> Estimate {
        Estimate {
            copies,
            most_before: before,
            cost: Cost { partial: true, ..Cost::default() },
            links: HashMap::new(),
            has_clones: false,
        }
    }

    /// If this is cancelled, the estimate keeps what was counted, and stays marked as partial.
    pub async fn walk(&mut self, pool: &Pool, top: Ino) -> Outcome {
        let (top, mut directories) = (pool.files.nodes.get(top).await?.attributes(), Vec::new());
        match top.inode.kind {
            Kind::Directory => directories.push(top.ino),
            _ => self.count(&top, 1),
        }
        while let Some(directory) = directories.pop() {
            let mut entries = LISTINGS.scan_under(&pool.meta, directory);
            while let Some((_, listing)) = entries.next().await? {
                let Ok(node) = pool.files.nodes.get(listing.ino).await else { continue };
                match node.attributes() {
                    child if child.inode.copies_pinned => {}
                    // One that has moved since is met where it is now, if at all.
                    child if child.inode.kind == Kind::Directory => directories
                        .extend((child.inode.parent == directory && child.ino != top.ino).then_some(child.ino)),
                    child => self.count(&child, child.inode.links),
                }
            }
        }
        self.cost.partial = false;
        Ok(())
    }

    fn count(&mut self, file: &Attributes, links: u32) {
        let before = file.inode.copies;
        let is_in_metadata = matches!(file.inode.body, Body::Inline { .. });
        if file.inode.kind != Kind::File || before == self.copies || file.occupied == 0 || is_in_metadata {
            return;
        }
        if links > 1 {
            // One name is enough to raise its copies, and it takes all to lower them.
            let needed = if before < self.copies { 1 } else { links };
            let (met, _) = self.links.entry(file.ino).or_insert((0, needed));
            *met += 1;
            if *met != needed {
                return;
            }
        }
        let total = if before < self.copies { &mut self.cost.bytes_to_copy } else { &mut self.cost.bytes_freed };
        *total = total.saturating_add(file.occupied.saturating_mul(before.abs_diff(self.copies).into()));
        self.has_clones |= file.inode.is_mapped;
        (self.cost.files, self.most_before) = (self.cost.files + 1, self.most_before.max(before));
    }

    /// `room` is what the disks can still take, over all of them.
    pub fn conclude(self, room: u64) -> Cost {
        let Estimate { copies, most_before, mut cost, links, has_clones } = self;
        if has_clones {
            cost.notes.push("Each clone is counted in full, so less may be copied or freed.".into());
        }
        if copies < most_before {
            let risk = match copies {
                1 => "one dead disk damages every large file here, and a bad block cannot be healed".into(),
                _ => format!("{copies} dead disks can damage the files here, where it took {most_before}"),
            };
            cost.notes.push(format!("With copies={copies}, {risk}. The surplus copies are deleted at once."));
        }
        if let Some(short @ 1..) = cost.bytes_to_copy.checked_sub(room.saturating_add(cost.bytes_freed)) {
            cost.notes.push(format!(
                "The disks are {} short of room for the new copies, and fill up; add a disk, or ask for fewer.",
                show_size(short)
            ));
        }
        if let linked @ 1.. = links.values().filter(|(met, needed)| met < needed && !cost.partial).count() {
            cost.notes.push(format!(
                "Not counted: {linked} with a link elsewhere, which keep the copies that its directory asks for."
            ));
        }
        cost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meta::Inode;

    /// Meets inodes, each given with its links, that hold 100 bytes in 2 copies.
    fn cost(copies: u8, room: u64, names: &[(u64, u32)]) -> Cost {
        let mut estimate = Estimate::new(2, copies);
        for (ino, links) in names {
            let inode = Inode { copies: 2, ..Inode::default() };
            estimate.count(&Attributes { ino: Ino(*ino), inode, occupied: 100 }, *links);
        }
        estimate.cost.partial = false;
        estimate.conclude(room)
    }

    #[test]
    fn a_linked_file_counts_once_and_is_lowered_only_with_all_its_names() {
        let names = [(1, 1), (2, 2), (2, 2), (3, 2)];
        let (raised, lowered) = (cost(4, 600, &names), cost(1, 0, &names));
        assert_eq!((raised.files, raised.bytes_to_copy, raised.notes.len()), (3, 600, 0));
        assert_eq!((lowered.files, lowered.bytes_freed), (2, 200));
        assert!(lowered.notes[0].contains("one dead disk") && lowered.notes[1].contains("1 with a link"));
    }

    #[test]
    fn copies_that_will_not_fit_are_foretold() {
        assert!(cost(3, 60, &[(1, 1)]).notes[0].contains("40 B short"));
    }
}

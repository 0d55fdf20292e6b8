// SPDX-License-Identifier: GPL-2.0

//! The hash table of multicast groups, which the driver edits entry by entry.

use crate::{fabric::Hca, firmware::Failure, require, violation::Checked};
use std::collections::{BTreeMap, BTreeSet};
use subnet::{faults::Verb, smp::get32, Gid};

/// Offsets in an entry.
mod at {
    pub const NEXT: usize = 0;
    pub const COUNT: usize = 4;
    pub const GID: usize = 16;
    pub const MEMBERS: usize = 32;
}

const BLOCKS_LOOPBACK: u32 = 1 << 30;
const NUMBER_MASK: u32 = 0xff_ffff;

/// A group, and a QP's number with its flags.
type Member = (Gid, u32);

#[derive(Default)]
pub struct Groups {
    /// The entries below this are the heads of the chains.
    pub buckets: u32,
    pub entry_len: usize,
    /// Those that have members.
    entries: BTreeMap<u32, Vec<u8>>,
    members: BTreeSet<Member>,
}

impl Groups {
    pub fn hash(&self, gid: &[u8]) -> u32 {
        let mix = |hash: u32, byte: &u8| hash.wrapping_mul(31).wrapping_add((*byte).into());
        gid.iter().take(size_of::<Gid>()).fold(0, mix) % self.buckets.max(1)
    }

    pub fn read(&self, index: u32) -> &[u8] {
        self.entries.get(&index).map_or(&[], |entry| entry)
    }

    /// The members of the entries that a chain leads to.
    fn reachable(&self) -> Checked<BTreeSet<Member>> {
        let mut members = BTreeSet::new();
        for (&bucket, head) in self.entries.range(..self.buckets) {
            let next = |entry: &&Vec<u8>| match get32(entry, at::NEXT) >> 6 {
                0 => None,
                index => self.entries.get(&index),
            };
            for (place, entry) in std::iter::successors(Some(head), next).enumerate() {
                let gid: Gid = entry[at::GID..at::MEMBERS].try_into().unwrap_or_default();
                let is_sound = self.hash(&gid) == bucket && place < self.entries.len();
                require!(
                    is_sound,
                    BadCommand,
                    "{gid:02x?} is in the chain of {bucket:#x}"
                );
                let count = get32(entry, at::COUNT) & NUMBER_MASK;
                let words = entry[at::MEMBERS..].chunks_exact(4).take(count as usize);
                members.extend(words.map(|word| (gid, get32(word, 0))));
            }
        }
        Ok(members)
    }

    /// Replaces an entry, and attaches and detaches QPs to match.
    pub fn write(&mut self, hca: &mut Hca, index: u32, input: &[u8]) -> Result<(), Failure> {
        let old = self.entries.remove(&index);
        if get32(input, at::COUNT) & NUMBER_MASK != 0 {
            self.entries.insert(index, input[..self.entry_len].to_vec());
        }
        let members = self.reachable()?;
        if members.len() > self.members.len() && hca.refuses(Verb::AttachMcast) {
            self.entries.remove(&index);
            self.entries.extend(old.map(|old| (index, old)));
            return Err(Failure::Refused);
        }
        let old = std::mem::replace(&mut self.members, members);
        for (gid, member) in old.difference(&self.members) {
            hca.detach(member & NUMBER_MASK, *gid);
        }
        for (gid, member) in self.members.difference(&old) {
            hca.attach(member & NUMBER_MASK, *gid)?;
            hca.qp(member & NUMBER_MASK)?.context.blocks_loopback = member & BLOCKS_LOOPBACK != 0;
        }
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Tests of [`RcuCell`] and [`RcuTable`]: what readers find, and when a value is dropped.

use super::{eventually, linger, start, Count, DropCount};
use crate::{Keyed, RcuCell, RcuTable, ReadSection};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

/// A keyed value that counts its drops.
struct Entry {
    key: u32,
    _dropped: DropCount,
}

impl Keyed for Entry {
    type Key = u32;

    fn key(&self) -> &u32 {
        &self.key
    }

    /// Hashes only `key / 100`, so that keys in the same hundred share a bucket whatever the
    /// secret.
    fn hash_input(key: &u32) -> [u32; 3] {
        [key / 100, 0, 0]
    }
}

fn entry(key: u32, drops: &Count) -> Result<Arc<Entry>> {
    let _dropped = DropCount(drops.clone());
    Ok(Arc::new(Entry { key, _dropped }, GFP_KERNEL)?)
}

fn key_in(cell: &RcuCell<Entry>) -> Option<u32> {
    Some(cell.get(ReadSection::new(&rcu::read_lock()))?.key)
}

fn table_of(capacity: usize, keys: &[u32], drops: &Count) -> Result<Pin<KBox<RcuTable<Entry>>>> {
    let table = KBox::pin_init(RcuTable::new(capacity), GFP_KERNEL)?;
    for &key in keys {
        table.insert(entry(key, drops)?, GFP_KERNEL)?;
    }
    Ok(table)
}

/// Whether these are the only keys below 1000 that lead to an entry, and each to its own.
fn holds(table: &RcuTable<Entry>, keys: &[u32]) -> bool {
    let reader = rcu::read_lock();
    let found =
        (0..1000).filter_map(|key| Some((key, table.get(&key, ReadSection::new(&reader))?)));
    (found.map(|(key, entry)| (key, entry.key))).eq(keys.iter().map(|&key| (key, key)))
}

#[kunit_tests(sync_ext_rcu)]
mod suite {
    use super::*;

    #[test]
    fn cell_hands_back_the_old_value_and_drops_the_last() -> Result {
        let (cell, drops) = (RcuCell::empty(), Count::new()?);
        assert_eq!(key_in(&cell), None);
        assert!(cell.replace(Some(entry(1, &drops)?)).is_none());
        assert_eq!(key_in(&cell), Some(1));
        let old = cell.replace(Some(entry(2, &drops)?));
        assert_eq!((key_in(&cell), drops.get()), (Some(2), 0));
        assert_eq!(old.map(|entry| entry.key), Some(1));
        drop(cell);
        assert_eq!(drops.get(), 2);
        Ok(())
    }

    #[test]
    fn replace_waits_for_a_reader() -> Result {
        let cell = Arc::new(RcuCell::empty(), GFP_KERNEL)?;
        cell.replace(Some(entry(1, &Count::new()?)?));
        let steps = Count::new()?;
        let (shared, taken) = (cell.clone(), steps.clone());
        let _worker = start(move || {
            let reader = rcu::read_lock();
            shared.get(ReadSection::new(&reader))?;
            taken.add();
            linger();
            taken.add();
            None
        })?;
        assert!(steps.reaches(1));
        let old = cell.replace(None);
        assert_eq!(steps.get(), 2);
        assert!(old.is_some() && key_in(&cell).is_none());
        Ok(())
    }

    #[test]
    fn table_refuses_a_taken_key_and_an_entry_too_many() -> Result {
        let drops = Count::new()?;
        let table = table_of(2, &[1], &drops)?;
        assert_eq!(table.insert(entry(1, &drops)?, GFP_KERNEL), Err(EEXIST));
        table.insert(entry(2, &drops)?, GFP_KERNEL)?;
        table.remove(&7);
        assert_eq!(table.insert(entry(3, &drops)?, GFP_KERNEL), Err(ENOSPC));
        assert_eq!(drops.get(), 2);
        table.remove(&1);
        table.insert(entry(3, &drops)?, GFP_KERNEL)?;
        assert!(holds(&table, &[2, 3]));
        Ok(())
    }

    #[test]
    fn removal_anywhere_in_a_chain_leaves_the_rest() -> Result {
        let table = table_of(64, &[1, 2, 3, 4, 5, 100, 200, 999], &Count::new()?)?;
        for key in [3, 1, 5, 200] {
            table.remove(&key);
        }
        assert!(holds(&table, &[2, 4, 100, 999]));
        Ok(())
    }

    #[test]
    fn removed_entry_outlasts_its_reader() -> Result {
        let drops = Count::new()?;
        let table = table_of(8, &[1, 2, 3], &drops)?;
        let reader = rcu::read_lock();
        table.remove(&1);
        table.remove(&2);
        linger();
        let meanwhile = (table.reclaim(), drops.get());
        drop(reader);
        assert_eq!(meanwhile, (true, 0));
        assert!(eventually(|| !table.reclaim()));
        assert_eq!(drops.get(), 2);
        Ok(())
    }

    #[test]
    fn dropping_the_table_drops_present_and_removed_entries() -> Result {
        let drops = Count::new()?;
        let table = table_of(16, &[1, 2, 3, 100, 200], &drops)?;
        table.remove(&2);
        table.remove(&100);
        drop(table);
        assert_eq!(drops.get(), 5);
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The words that every fault control takes, and the counting that they ask for.

use core::marker::PhantomData;
use kernel::{fmt, prelude::*};

/// Some kinds, with a bit for each.
pub(super) type Set = u64;

/// Fewer than a [`Set`] has bits, since [`Rules`] are copied on the stack.
const MAX_KINDS: usize = 34;

/// An enum of things that a fault can strike.
pub(crate) trait Named: Copy + 'static {
    /// Every value with its name, in order.
    const ALL: &'static [(Self, &'static str)];

    fn index(self) -> usize;

    #[inline]
    fn is_in(self, set: Set) -> bool {
        set & (1 << self.index()) != 0
    }
}

macro_rules! kinds {
    ($(#[$doc:meta])* enum $name:ident { $($variant:ident: $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq)]
        pub(crate) enum $name {
            $($variant,)*
        }

        impl $crate::faults::rules::Named for $name {
            const ALL: &'static [(Self, &'static str)] = &[$((Self::$variant, $word),)*];

            #[inline]
            fn index(self) -> usize {
                self as usize
            }
        }
    };
}

/// The [`Set`] of these variants.
macro_rules! bits {
    ($name:ident: $($variant:ident)*) => {
        $((1 << $name::$variant as u32))|*
    };
}

pub(super) use {bits, kinds};

/// A count that is never used up.
const ALL: u32 = u32::MAX;

/// What one control takes.
pub(super) struct Menu {
    /// How the names of its counters start.
    pub(super) struck: &'static str,
    /// The kinds that take any count.
    pub(super) counted: Set,
    /// The kinds that are either on or off.
    pub(super) switched: Set,
    pub(super) groups: &'static [(&'static str, Set)],
}

#[derive(Clone, Copy, Default)]
struct Rule {
    skip: u32,
    left: u32,
    struck: u64,
}

/// What one control has been asked to do.
#[derive(Clone)]
pub(crate) struct Rules<K> {
    /// The kinds whose rules have strikes left.
    active: Set,
    menu: &'static Menu,
    rules: [Rule; MAX_KINDS],
    _kind: PhantomData<K>,
}

pub(super) fn parse_count(word: &str) -> Result<u32> {
    match word {
        "all" => Ok(ALL),
        _ => word.parse().map_err(|_| EINVAL),
    }
}

pub(super) fn parse_kind<K: Named>(word: &str) -> Result<K> {
    let found = K::ALL.iter().find(|(_, name)| *name == word);
    found.map(|(kind, _)| *kind).ok_or(EINVAL)
}

impl<K: Named> Rules<K> {
    pub(super) fn new(menu: &'static Menu) -> Self {
        const { assert!(K::ALL.len() <= MAX_KINDS) };
        Self {
            active: 0,
            menu,
            rules: [Rule::default(); MAX_KINDS],
            _kind: PhantomData,
        }
    }

    /// Carries out `KIND [COUNT] [after SKIP]` or `none`, and returns the kinds that it sets to 0.
    pub(super) fn set(&mut self, line: &str) -> Result<Set> {
        let (kinds, left, skip) = self.parse(line)?;
        for (kind, _) in K::ALL.iter().filter(|(kind, _)| kind.is_in(kinds)) {
            let rule = &mut self.rules[kind.index()];
            (rule.left, rule.skip) = (left, if left == 0 { 0 } else { skip });
        }
        if left == 0 {
            self.active &= !kinds;
            return Ok(kinds);
        }
        self.active |= kinds;
        Ok(0)
    }

    fn parse(&self, line: &str) -> Result<(Set, u32, u32)> {
        let offered = self.menu.counted | self.menu.switched;
        if line == "none" {
            return Ok((offered, 0, 0));
        }
        let mut words = line.split_ascii_whitespace().peekable();
        let name = words.next().ok_or(EINVAL)?;
        let kinds = match self.menu.groups.iter().find(|(group, _)| *group == name) {
            Some((_, kinds)) => *kinds,
            None => 1 << parse_kind::<K>(name)?.index(),
        };
        let count = words.next_if(|word| *word != "after");
        let left = count.map_or(Ok(ALL), parse_count)?;
        let skip = match (words.next(), words.next(), words.next()) {
            (None, ..) => 0,
            (Some("after"), Some(skip), None) => skip.parse().map_err(|_| EINVAL)?,
            _ => return Err(EINVAL),
        };
        let allowed = match (left, skip) {
            (0 | ALL, 0) => offered,
            _ => self.menu.counted,
        };
        if kinds & !allowed != 0 {
            return Err(EINVAL);
        }
        Ok((kinds, left, skip))
    }

    #[inline]
    pub(super) fn is_set(&self, kind: K) -> bool {
        kind.is_in(self.active)
    }

    #[inline]
    pub(super) fn has_any(&self, kinds: Set) -> bool {
        self.active & kinds != 0
    }

    /// Says whether the fault strikes this one of `kind`, and counts it.
    #[inline]
    pub(crate) fn strikes(&mut self, kind: K) -> bool {
        self.is_set(kind) && self.advance(kind)
    }

    #[cold]
    fn advance(&mut self, kind: K) -> bool {
        let rule = &mut self.rules[kind.index()];
        if rule.skip != 0 {
            rule.skip -= 1;
            return false;
        }
        rule.struck += 1;
        if rule.left != ALL {
            rule.left -= 1;
        }
        if rule.left == 0 {
            self.active &= !(1 << kind.index());
        }
        true
    }

    /// Counts a strike that no rule asked for.
    pub(super) fn count(&mut self, kind: K) {
        self.rules[kind.index()].struck += 1;
    }

    #[cfg(CONFIG_KUNIT = "y")]
    pub(crate) fn struck(&self, kind: K) -> u64 {
        self.rules[kind.index()].struck
    }

    fn offered(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        let offered = self.menu.counted | self.menu.switched;
        (K::ALL.iter().zip(&self.rules))
            .filter(move |((kind, _), _)| kind.is_in(offered))
            .map(|((_, name), rule)| (*name, rule))
    }

    /// Shows what is left of each rule, in the words that would set it.
    pub(crate) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offered().try_for_each(|(name, rule)| {
            match rule.left {
                ALL => write!(f, "{name} all")?,
                left => write!(f, "{name} {left}")?,
            }
            match rule.skip {
                0 => writeln!(f),
                skip => writeln!(f, " after {skip}"),
            }
        })
    }

    pub(crate) fn show_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offered()
            .try_for_each(|(name, rule)| writeln!(f, "{}_{name} {}", self.menu.struck, rule.struck))
    }
}

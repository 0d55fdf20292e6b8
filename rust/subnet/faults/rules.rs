// SPDX-License-Identifier: GPL-2.0

//! The words that every fault control takes, and the counting that they ask for.

use core::{fmt, marker::PhantomData};

/// Some kinds, with a bit for each.
pub type Set = u64;

/// Fewer than a [`Set`] has bits, since [`Rules`] are copied on the stack.
const MAX_KINDS: usize = 35;

/// An enum of things that a fault can strike.
pub trait Named: Copy + 'static {
    /// Every value with its name, in order.
    const ALL: &'static [(Self, &'static str)];

    fn index(self) -> usize;

    #[inline]
    fn is_in(self, set: Set) -> bool {
        set & (1 << self.index()) != 0
    }
}

/// Declares an enum that is [`Named`].
#[macro_export]
macro_rules! kinds {
    ($(#[$doc:meta])* $vis:vis enum $name:ident { $($variant:ident: $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq)]
        $vis enum $name {
            $($variant,)*
        }

        impl $crate::faults::Named for $name {
            const ALL: &'static [(Self, &'static str)] = &[$((Self::$variant, $word),)*];

            #[inline]
            fn index(self) -> usize {
                self as usize
            }
        }
    };
}

/// The [`Set`] of these variants.
#[macro_export]
macro_rules! bits {
    ($name:ident: $($variant:ident)*) => {
        $((1 << $name::$variant as u32))|*
    };
}

/// A count that is never used up.
const ALL: u32 = u32::MAX;

/// What one control takes.
pub struct Menu {
    /// How the names of its counters start.
    pub struck: &'static str,
    /// The kinds that take any count.
    pub counted: Set,
    /// The kinds that are either on or off.
    pub switched: Set,
    pub groups: &'static [(&'static str, Set)],
}

#[derive(Clone, Copy, Default)]
struct Rule {
    skip: u32,
    left: u32,
    struck: u64,
}

/// What one control has been asked to do.
#[derive(Clone)]
pub struct Rules<K> {
    /// The kinds whose rules have strikes left.
    active: Set,
    menu: &'static Menu,
    rules: [Rule; MAX_KINDS],
    _kind: PhantomData<K>,
}

pub fn parse_count(word: &str) -> Option<u32> {
    match word {
        "all" => Some(ALL),
        _ => word.parse().ok(),
    }
}

pub fn parse_kind<K: Named>(word: &str) -> Option<K> {
    let found = K::ALL.iter().find(|(_, name)| *name == word);
    found.map(|(kind, _)| *kind)
}

impl<K: Named> Rules<K> {
    pub fn new(menu: &'static Menu) -> Self {
        const { assert!(K::ALL.len() <= MAX_KINDS) };
        Self {
            active: 0,
            menu,
            rules: [Rule::default(); MAX_KINDS],
            _kind: PhantomData,
        }
    }

    /// Carries out `KIND [COUNT] [after SKIP]` or `none`, and returns the kinds that it sets to 0.
    pub fn set(&mut self, line: &str) -> Option<Set> {
        let (kinds, left, skip) = self.parse(line)?;
        for (kind, _) in K::ALL.iter().filter(|(kind, _)| kind.is_in(kinds)) {
            let rule = &mut self.rules[kind.index()];
            (rule.left, rule.skip) = (left, if left == 0 { 0 } else { skip });
        }
        if left == 0 {
            self.active &= !kinds;
            return Some(kinds);
        }
        self.active |= kinds;
        Some(0)
    }

    fn parse(&self, line: &str) -> Option<(Set, u32, u32)> {
        let offered = self.menu.counted | self.menu.switched;
        if line == "none" {
            return Some((offered, 0, 0));
        }
        let mut words = line.split_ascii_whitespace().peekable();
        let name = words.next()?;
        let kinds = match self.menu.groups.iter().find(|(group, _)| *group == name) {
            Some((_, kinds)) => *kinds,
            None => 1 << parse_kind::<K>(name)?.index(),
        };
        let count = words.next_if(|word| *word != "after");
        let left = count.map_or(Some(ALL), parse_count)?;
        let skip = match (words.next(), words.next(), words.next()) {
            (None, ..) => 0,
            (Some("after"), Some(skip), None) => skip.parse().ok()?,
            _ => return None,
        };
        let allowed = match (left, skip) {
            (0 | ALL, 0) => offered,
            _ => self.menu.counted,
        };
        if kinds & !allowed != 0 {
            return None;
        }
        Some((kinds, left, skip))
    }

    #[inline]
    pub fn is_set(&self, kind: K) -> bool {
        kind.is_in(self.active)
    }

    #[inline]
    pub fn has_any(&self, kinds: Set) -> bool {
        self.active & kinds != 0
    }

    /// Says whether the fault strikes this one of `kind`, and counts it.
    #[inline]
    pub fn strikes(&mut self, kind: K) -> bool {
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
    pub fn count(&mut self, kind: K) {
        self.rules[kind.index()].struck += 1;
    }

    pub fn struck(&self, kind: K) -> u64 {
        self.rules[kind.index()].struck
    }

    fn offered(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        let offered = self.menu.counted | self.menu.switched;
        (K::ALL.iter().zip(&self.rules))
            .filter(move |((kind, _), _)| kind.is_in(offered))
            .map(|((_, name), rule)| (*name, rule))
    }

    /// Shows what is left of each rule, in the words that would set it.
    pub fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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

    pub fn show_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offered()
            .try_for_each(|(name, rule)| writeln!(f, "{}_{name} {}", self.menu.struck, rule.struck))
    }
}

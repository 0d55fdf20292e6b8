// SPDX-License-Identifier: GPL-2.0

//! The numbers and switches that operators write to files. White space around them is ignored.

/// Reads a number as C's `%i` does: hexadecimal after `0x`, octal after `0`, and otherwise decimal.
pub fn parse_number(text: &[u8]) -> Option<u32> {
    let text = text.trim_ascii();
    let (radix, digits) = match text.strip_prefix(b"+").unwrap_or(text) {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        digits @ [b'0', ..] => (8, digits),
        digits => (10, digits),
    };
    digits.first()?;
    digits.iter().try_fold(0u32, |number, &digit| {
        number
            .checked_mul(radix)?
            .checked_add(char::from(digit).to_digit(radix)?)
    })
}

/// Reads a number, of which any but 0 means on, or a word such as `on` or `No`.
pub fn parse_switch(text: &[u8]) -> Option<bool> {
    let is_any = |words: [&str; 4]| {
        words
            .iter()
            .any(|word| text.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    };
    if is_any(["on", "y", "yes", "true"]) {
        Some(true)
    } else if is_any(["off", "n", "no", "false"]) {
        Some(false)
    } else {
        parse_number(text).map(|number| number != 0)
    }
}

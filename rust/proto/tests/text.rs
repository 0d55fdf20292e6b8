// SPDX-License-Identifier: GPL-2.0

use ipoib_proto::text::{parse_number, parse_switch};

#[test]
fn numbers_are_read_as_c_reads_them() {
    for text in ["0x8001", "0X8001\n", " 32769\r\n", "0100001", "+0x008001"] {
        assert_eq!(parse_number(text.as_bytes()), Some(0x8001), "{text:?}");
    }
    assert_eq!(parse_number(b"0"), Some(0));
    assert_eq!(parse_number(b"0xFfFfFfFf"), Some(u32::MAX));
}

#[test]
fn anything_else_is_no_number() {
    for text in [
        "",
        "\n",
        "0x",
        "+",
        "-1",
        "08",
        "12a",
        "1 2",
        "ffff",
        "0x100000000",
        "é",
    ] {
        assert_eq!(parse_number(text.as_bytes()), None, "{text:?}");
    }
}

#[test]
fn a_switch_is_a_number_or_a_word() {
    let read = |texts: [&str; 4]| texts.map(|text| parse_switch(text.as_bytes()));
    assert_eq!(read(["1", "0x10\n", "ON", "Yes\n"]), [Some(true); 4]);
    assert_eq!(read(["0", "00\n", "off", " N"]), [Some(false); 4]);
    assert_eq!(read(["", "maybe", "nonsense", "1x"]), [None; 4]);
}

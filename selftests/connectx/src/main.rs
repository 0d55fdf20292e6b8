// SPDX-License-Identifier: GPL-2.0

//! `connectx DIRECTORY CARD...` makes a socket in DIRECTORY for each CARD, such as `mlx5_0`, and one
//! named `control`. It prints "ready" once they listen, and serves them until it is ended.

use connectx::{
    fabric::{Card, Fabric},
    mlx4::Mlx4,
    mlx5::Mlx5,
    pci::{Function, Machine},
};
use std::{env, error::Error, panic, path::PathBuf, process, sync::Arc, thread};

fn main() -> Result<(), Box<dyn Error>> {
    // QEMU would wait a minute for each answer from a thread that has gone.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));

    let mut arguments = env::args().skip(1);
    let directory = PathBuf::from(
        arguments
            .next()
            .ok_or("usage: connectx DIRECTORY CARD...")?,
    );
    let names: Vec<_> = arguments.collect();
    let mut fabric = Fabric::default();
    for name in &names {
        let card: Box<dyn Card> = match name.split_once('_') {
            Some(("mlx4", _)) => Box::<Mlx4>::default(),
            Some(("mlx5", _)) => Box::<Mlx5>::default(),
            _ => return Err(format!("'{name}' is no card's name, such as mlx5_0").into()),
        };
        fabric.add(name, card).ok_or("the switch is full")?;
    }

    let machine = Arc::new(Machine::new(fabric));
    let cards = (names.iter().enumerate())
        .map(|(index, name)| (name.as_str(), Function::card(&machine, index)));
    for (name, mut function) in cards.chain([("control", Function::control(&machine))]) {
        let server = function.listen(&directory.join(name))?;
        thread::spawn(move || {
            if let Err(error) = server.run(&mut function) {
                eprintln!("connectx: {error}");
            }
        });
    }
    println!("ready");
    machine.keep_time()
}

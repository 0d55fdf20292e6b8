// SPDX-License-Identifier: GPL-2.0

//! Takes the layouts of mlx5's commands from the kernel's source, which `LINUX_SRC` names.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    let linux = env::var("LINUX_SRC").map_err(|_| "set LINUX_SRC to a Linux source tree")?;
    let headers = Path::new(&linux).join("include/linux/mlx5");
    println!("cargo::rerun-if-env-changed=LINUX_SRC");
    println!("cargo::rerun-if-changed={}", headers.display());
    println!("cargo::rerun-if-changed=src/mlx5/ifc.h");

    let bindgen = Command::new("bindgen")
        .args(["src/mlx5/ifc.h", "--no-layout-tests", "--no-derive-debug"])
        .args([
            "--no-prepend-enum-name",
            "--rust-target",
            "1.85",
            "--",
            "-I",
        ])
        .arg(headers)
        .output()?;
    if !bindgen.status.success() {
        return Err(String::from_utf8_lossy(&bindgen.stderr).into());
    }
    let mut code = String::from_utf8(bindgen.stdout)?;
    // The drivers' macros name `struct mlx5_ifc_qpc_bits` by `qpc`, and so do ours.
    let aliases: Vec<_> = (code.lines())
        .filter_map(|line| {
            line.strip_prefix("pub struct mlx5_ifc_")?
                .strip_suffix("_bits {")
        })
        .map(|name| format!("pub type {name} = mlx5_ifc_{name}_bits;\n"))
        .collect();
    code.extend(aliases);
    fs::write(Path::new(&env::var("OUT_DIR")?).join("ifc.rs"), code)?;
    Ok(())
}

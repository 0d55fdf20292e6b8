# SPDX-License-Identifier: GPL-2.0
#
# scripts/rpm defines the ipoib_ macros.

# The files are sources, and must reach DKMS unchanged.
%global __os_install_post %{nil}

Name:           ipoib-rs-dkms
Version:        %{ipoib_version}
Release:        1
Summary:        IP-over-InfiniBand driver in Rust, with connected mode (DKMS)
License:        GPL-2.0-only AND (Apache-2.0 OR MIT) AND (BSD-2-Clause OR Apache-2.0 OR MIT)
Group:          System Environment/Kernel
Source0:        ipoib-rs-%{version}.tar.gz
Source1:        refresh.sh
BuildArch:      noarch
Requires:       dkms >= 3, gcc, make, tar, rust >= 1.85, rust-src, rustfmt, /usr/bin/bindgen
Requires:       python3 >= 3.9
Requires(preun): dkms
Recommends:     kernel-devel
Conflicts:      ipoib-rs-common

%description
Builds the module ib_ipoib_rs for each installed kernel that can have it, and
has modprobe load it in place of the in-tree ib_ipoib. Other kernels keep the
in-tree driver, with a warning when they are installed.

%prep
%setup -q -n ipoib-rs-%{version}

%build

%install
bash packaging/dkms/stage %{buildroot}
# That hook is for Debian's kernels.
rm -r %{buildroot}/etc
gzip -9n %{buildroot}/usr/share/man/man8/ipoibctl.8

%pre
%include %{SOURCE1}
keep_loaded_module

%preun
if [ -n "$(dkms status ipoib-rs/%{version})" ]; then
    dkms remove ipoib-rs/%{version} --all
fi

%postun
%include %{SOURCE1}
if [ "$1" = 0 ]; then
    for directory in /lib/modules/*; do
        refresh_kernel "$(basename "$directory")"
    done
fi

%posttrans
# By now an upgrade has removed the earlier version's modules.
/usr/lib/dkms/common.postinst ipoib-rs %{version}
status=$?
/usr/libexec/ipoib-rs/check-kernels
exit $status

%files
%license COPYING
%doc README.md CHANGELOG.md Documentation
/usr/src/ipoib-rs-%{version}
/usr/lib/dracut/dracut.conf.d/50-ipoib-rs.conf
/usr/lib/kernel/install.d/99-ipoib-rs.install
/usr/lib/modprobe.d/ipoib-rs-takeover.conf
/usr/libexec/ipoib-rs
/usr/bin/ipoibctl
/usr/share/ipoib-rs
/usr/share/man/man8/ipoibctl.8.gz
/usr/share/initramfs-tools/hooks/ipoib-rs

%changelog
* %{ipoib_date} ipoib-rs <root@localhost> - %{version}-1
- Made from the source of this version. CHANGELOG.md there lists the changes.

# SPDX-License-Identifier: GPL-2.0
#
# scripts/rpm has built the modules and staged each package's files. It defines the ipoib_ macros.

# Any change to a module would break its signature.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name:           ipoib-rs-modules-%{ipoib_kernel_name}
Version:        %{ipoib_version}
Release:        1
Summary:        IP-over-InfiniBand driver in Rust, with connected mode (built module)
License:        GPL-2.0-only
Group:          System Environment/Kernel
Source0:        refresh.sh
Requires:       ipoib-rs-common >= %{version}, kernel-uname-r = %{ipoib_kernel}

%description
The module ib_ipoib_rs, built for Linux %{ipoib_kernel}.
It needs no compiler, and serves only that kernel.

%package -n ipoib-rs-common
Summary:        IP-over-InfiniBand driver in Rust (ipoibctl, modprobe rules and hooks)
BuildArch:      noarch
Requires:       kmod, python3 >= 3.9

%description -n ipoib-rs-common
Has modprobe load ib_ipoib_rs in place of the in-tree ib_ipoib, and warns when
a kernel is installed that lacks it. The module is in ipoib-rs-modules-RELEASE.

%prep
cp -a %{_sourcedir}/staged/. .

%build

%install
mkdir -p %{buildroot}
cp -a common/usr modules/usr %{buildroot}
gzip -9n %{buildroot}/usr/share/man/man8/ipoibctl.8

%pre
%include %{SOURCE0}
keep_loaded_module

%posttrans
%include %{SOURCE0}
refresh_kernel '%{ipoib_kernel}'
status=$?
/usr/libexec/ipoib-rs/check-kernels
exit $status

%postun
%include %{SOURCE0}
[ "$1" != 0 ] || refresh_kernel '%{ipoib_kernel}'

%postun -n ipoib-rs-common
%include %{SOURCE0}
if [ "$1" = 0 ]; then
    for directory in /lib/modules/*; do
        refresh_kernel "$(basename "$directory")"
    done
fi

%files
/usr/lib/modules/%{ipoib_kernel}/updates/*.ko

%files -n ipoib-rs-common
%license COPYING
%doc README.md CHANGELOG.md Documentation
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

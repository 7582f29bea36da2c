#!/bin/bash
# Runs a command as root in a QEMU guest that has a Soft-RoCE device, rxe0, and no
# other network. The guest sees /usr and the current folder, read-only, at their
# own paths. Exits with the command's status.
#
# Usage: rdma-guest.sh COMMAND [ARG...]
# Needs Debian 12, with qemu-system-x86 and iproute2.
set -euo pipefail
cache=$PWD/.cache/rdma-guest
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Appends a module to the load order, after those that it needs.
add_module() {
	local file dependency out=$cache/root/modules/$1.ko
	file=$(find "$work/packages" -name "${1//[-_]/[-_]}.ko*")
	[[ -n $file && ! -e $out ]] || return 0
	xz -dcf "$file" >"$out"
	for dependency in $(grep -aoP '\x00depends=\K[\w,-]*' "$out" | tr , ' '); do add_module "$dependency"; done
	echo "$1" >>"$cache/root/modules/order"
}

# The kernel is unpacked, never installed.
if [[ ! -e $cache/vmlinuz ]]; then
	kernel=$(apt-cache depends linux-image-6.12-amd64 | awk '/Depends:/ {print $2; exit}')
	(cd "$work" && apt-get download -qq "$kernel" busybox-static && for deb in *.deb; do dpkg -x "$deb" packages; done)
	rm -rf "$cache"
	mkdir -p "$cache/root/modules"
	cp "$work/packages/bin/busybox" "$cache/root/"
	for module in virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe rdma_ucm dummy veth; do add_module "$module"; done
	cp "$work"/packages/boot/vmlinuz-* "$cache/vmlinuz"
fi

cp -a "$cache/root" "$work/root"
printf '%q ' "$@" >"$work/root/command"
cat >"$work/root/init" <<EOF
#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp /run /etc/libibverbs.d /usr "$PWD"
for dir in bin sbin lib lib64; do /busybox ln -s usr/\$dir /\$dir; done
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox mount -t devtmpfs dev /dev
/busybox mkdir /dev/shm
/busybox mount -t tmpfs shm /dev/shm
for module in \$(/busybox cat /modules/order); do /busybox insmod /modules/\$module.ko; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 usr /usr
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 cwd "$PWD"
echo 'driver rxe' >/etc/libibverbs.d/rxe.driver
export PATH=/usr/bin:/usr/sbin HOME=/tmp
ulimit -l unlimited
/usr/bin/ip link set lo up
/usr/bin/ip link add d0 mtu 9000 up type dummy
/usr/bin/ip addr add 10.77.0.1/24 dev d0
rdma link add rxe0 type rxe netdev d0
cd "$PWD" && /usr/bin/bash /command
echo \$? >/dev/ttyS1
/busybox poweroff -f
EOF
chmod +x "$work/root/init"
(cd "$work/root" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$work/initrd"

share=security_model=none,readonly=on,multidevs=remap
timeout 1800 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4G \
	-nodefaults -nic none -display none -no-reboot -serial stdio -serial "file:$work/status" \
	-kernel "$cache/vmlinuz" -initrd "$work/initrd" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
	-virtfs "local,path=/usr,mount_tag=usr,$share" -virtfs "local,path=$PWD,mount_tag=cwd,$share" </dev/null | sed -u 's/\r$//'
status=$(tr -dc 0-9 <"$work/status")
exit "${status:-125}"

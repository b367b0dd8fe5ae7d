# The `install` and `deb` targets, for the top Makefile to include.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system
# mount(8) looks for helpers only in /sbin. An install to a private prefix stays within it.
HELPERDIR ?= $(if $(filter /usr /usr/local,$(PREFIX:/=)),/sbin,$(PREFIX)/sbin)

# Set this to install a program that is already built.
INSTALLED_PROGRAM ?= $(PROGRAM)

DEB_DIR := target/debian
DEB_ROOT := $(DEB_DIR)/debian/keelfs
DEB_VERSION = $(lastword $(shell $(abspath $(INSTALLED_PROGRAM)) --version))

# Whoever builds the package maintains it. DEBEMAIL may have the form `Name <address>`.
deb: export DEBFULLNAME ?= $(shell git config user.name 2>/dev/null || id -un)
deb: export DEBEMAIL ?= $(shell git config user.email 2>/dev/null || echo "$$(id -un)@$$(uname -n)")
DEB_MAINTAINER = $(if $(findstring <,$(DEBEMAIL)),$$DEBEMAIL,$$DEBFULLNAME <$$DEBEMAIL>)

.PHONY: install deb

install: $(INSTALLED_PROGRAM)
	install -D -m 755 $< "$(DESTDIR)$(BINDIR)/keelfs"
	umask 022 && mkdir -p "$(DESTDIR)$(HELPERDIR)" "$(DESTDIR)$(UNITDIR)"
	ln -sf "$(BINDIR)/keelfs" "$(DESTDIR)$(HELPERDIR)/mount.keelfs"
	ln -sf "$(BINDIR)/keelfs" "$(DESTDIR)$(HELPERDIR)/mount.fuse.keelfs"
	ln -sf "$(BINDIR)/keelfs" "$(DESTDIR)$(HELPERDIR)/mount.fuseblk.keelfs"
	sed 's|@BINDIR@|$(BINDIR)|' packaging/umount.keelfs.in > "$(DESTDIR)$(HELPERDIR)/umount.keelfs"
	chmod 755 "$(DESTDIR)$(HELPERDIR)/umount.keelfs"
	umask 022 && sed 's|@BINDIR@|$(BINDIR)|' packaging/keelfs@.service.in > "$(DESTDIR)$(UNITDIR)/keelfs@.service"
	umask 022 && $(abspath $<) manual "$(DESTDIR)$(DATADIR)"

deb: $(INSTALLED_PROGRAM)
	rm -rf $(DEB_DIR)
	$(MAKE) -f $(firstword $(MAKEFILE_LIST)) install DESTDIR=$(DEB_ROOT) PREFIX=/usr HELPERDIR=/usr/sbin
	install -d -m 755 $(DEB_ROOT)/DEBIAN $(DEB_ROOT)/etc/keelfs
	strip $(DEB_ROOT)/usr/bin/keelfs
	gzip -9n $(DEB_ROOT)/usr/share/man/man1/*
	mv $(DEB_ROOT)/usr/share/zsh/site-functions $(DEB_ROOT)/usr/share/zsh/vendor-completions
	touch $(DEB_DIR)/debian/control
	libraries=$$(cd $(DEB_DIR) && dpkg-shlibdeps -O debian/keelfs/usr/bin/keelfs) && \
	sed -e 's|@VERSION@|$(DEB_VERSION)|' -e "s|@ARCHITECTURE@|$$(dpkg --print-architecture)|" \
	    -e "s|@LIBRARIES@|$${libraries#*=}|" packaging/control.in > $(DEB_ROOT)/DEBIAN/control
	echo "Maintainer: $(DEB_MAINTAINER)" >> $(DEB_ROOT)/DEBIAN/control
	dpkg-deb --root-owner-group --build $(DEB_ROOT) $(DEB_DIR)
	rm -r $(DEB_DIR)/debian

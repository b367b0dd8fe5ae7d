.DEFAULT_GOAL := build
.PHONY: build tools test lint soak demo bench experiment

# The tests make filesystems, and an ordinary user's PATH may lack the programs for that.
export PATH := $(PATH):/usr/sbin:/sbin
# Mount tests mostly wait, so more of them than cores can run at once.
export RUST_TEST_THREADS ?= 4

COMPARE = cargo bench --locked --bench compare --
PROGRAM := target/release/keelfs

build: $(PROGRAM)

# A file target, so that `sudo make install` after `make` needs no cargo. Cargo leaves the file's time alone when only
# tests have changed, hence the touch.
$(PROGRAM): Cargo.toml Cargo.lock $(shell find src -name '*.rs')
	cargo build --release --locked --target-dir target
	@touch $@

tools:
	mount-tests/install-tools.sh

# ONLY=text runs the tests whose names contain it.
test: tools
	cargo test --locked --no-fail-fast -- $(ONLY)

lint: tools
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	git grep -lE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs shellcheck

soak:
	KEELFS_SOAK=1 cargo test --release --test crash -- --nocapture

demo: $(PROGRAM)
	benches/demo.sh $<

# Needs root. benches/compare/main.rs explains ONLY=, SYSTEMS= and the other variables.
bench: tools
	$(COMPARE) tables

# Needs root. Leaves its pages in target/experiment.
experiment: tools
	$(COMPARE) experiment

include packaging/install.mk

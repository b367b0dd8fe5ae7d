.DEFAULT_GOAL := build
.PHONY: build tools test lint soak demo bench experiment

# The tests make filesystems, and an ordinary user's PATH may lack the programs for that.
export PATH := $(PATH):/usr/sbin:/sbin
# Mount tests mostly wait, so more of them than cores can run at once.
export RUST_TEST_THREADS ?= 4

COMPARE = cargo bench --locked --bench compare --

build:
	cargo build --release --locked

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

demo: build
	benches/demo.sh $(or $(CARGO_TARGET_DIR),target)/release/keelfs

# Needs root. benches/compare/main.rs explains ONLY=, SYSTEMS=, COPIES= and FILES=.
bench: tools
	$(COMPARE) tables

# Needs root. Leaves its pages in target/experiment.
experiment: tools
	$(COMPARE) experiment

include packaging/install.mk

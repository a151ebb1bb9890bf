PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# datasets 3.6 is the last release that runs loading scripts. Its tests put it first on the path.
OLD_DATASETS := $(VENV)/datasets-3.6
LOWEST := .venv-lowest
# Packages are installed without bytecode, so each test subprocess would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint bench

demo: $(VENV)/installed
	rm -rf demo-model
	$(BIN)/seqtag check sample_corpus
	$(BIN)/seqtag train sample_corpus --model google/flan-t5-small --output-dir demo-model \
		--num_train_epochs 10 --eval_strategy no --save_strategy no
	$(BIN)/seqtag tag demo-model sample_corpus/test.conll --output demo-model/predicted.conll
	$(BIN)/seqtag score sample_corpus/test.conll demo-model/predicted.conll
	echo "Marta Lindqvist left Harrow Steel and moved to Lisbon to learn Portuguese." \
		| $(BIN)/seqtag tag demo-model - --format colour

test: $(VENV)/installed $(OLD_DATASETS)/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -nE 's/^(    |lora = )([a-z_]+)>=/\2==/p' setup.cfg > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --use-pep517 -r $(LOWEST)/bounds.txt -e . \
		build markdown-it-py pytest pytest-xdist seqeval seqscore 'setuptools>=68' trl
	# The environment's own datasets is 3.6, so the overlay directory stays empty.
	mkdir -p $(LOWEST)/datasets-3.6
	$(LOWEST)/bin/pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p seqtag_dataset -p collator
	$(BIN)/mypy -c "$$(cat seqtag_dataset.py)"
	$(BIN)/lint-imports

bench: $(VENV)/bench-installed $(OLD_DATASETS)/installed
	$(BIN)/python -m benchmarks $(BENCH)

$(VENV)/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r requirements.txt -e .
	touch $@

$(VENV)/bench-installed: requirements-bench.txt $(VENV)/installed
	$(BIN)/pip install --quiet -r $<
	touch $@

$(OLD_DATASETS)/installed: requirements-datasets-3.6.txt | $(VENV)/installed
	rm -rf $(OLD_DATASETS)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(OLD_DATASETS) -r $<
	touch $@

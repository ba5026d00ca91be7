// Takes MPSGraph's part by asking ../evaluator.py, which describes the messages.
// Where a Mac would crash, these abort. Where the evaluator fails, they exit with EXIT_HOST_GAP.
#pragma once
#include "objects.h"

// The number by which the MPS program with this text is run.
uint64_t load_program(string *text);

// Runs it on two arrays of tensors, and releases their buffers.
void run_program(uint64_t number, id inputs, id outputs);

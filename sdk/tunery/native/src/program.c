#include "program.h"

#include <dlfcn.h>
#include <string.h>

static const uint64_t MAGIC = 0xD225DE2F4214151E;
static const int64_t FIRST_SPECIAL_REGISTER = (int64_t)1 << 54;  // No result, or the VM itself.

enum { WORD_CALL = 1, WORD_RETURN, WORD_GOTO, WORD_IF };
enum { OPERAND_REGISTER, OPERAND_NUMBER, OPERAND_CONSTANT };

static const struct {
  const char* name;
  Operation operation;
  int fewest_operands;
} BUILT_IN[] = {
    {"vm.builtin.alloc_storage", OP_ALLOCATE_STORAGE, 4},
    {"vm.builtin.alloc_tensor", OP_ALLOCATE_TENSOR, 4},
    {"vm.builtin.alloc_shape_heap", OP_ALLOCATE_HEAP, 2},
    {"vm.builtin.reshape", OP_RESHAPE, 2},
    {"vm.builtin.copy", OP_ASSIGN, 1},
    {"vm.builtin.null_value", OP_CLEAR, 0},
    {"vm.builtin.make_shape", OP_MAKE_SHAPE, 2},
    {"vm.builtin.make_prim_value", OP_MAKE_NUMBER, 3},
    {"vm.builtin.match_shape", OP_MATCH_SHAPE, 3},
    {"vm.builtin.tensor_to_shape", OP_TENSOR_TO_SHAPE, 1},
    {"vm.builtin.read_if_cond", OP_READ_CONDITION, 1},
    {"vm.builtin.to_device", OP_TO_DEVICE, 2},
    {"runtime.TVMTensorCopyFromTo", OP_COPY_INTO, 2},
    {"vm.builtin.make_tuple", OP_RETURN, 0},  // A function makes one, of its results.
};

// A function of the program, a kernel, or one that is built in.
typedef struct {
  const char* name;
  bool has_code;
  size_t start, end, arguments, registers;
  Operation operation;
  int fewest_operands;
  Kernel kernel;
} Symbol;

struct Program {
  size_t symbol_count, constant_count, instruction_count, word_count;
  Symbol* symbols;
  Value* constants;
  const int64_t *starts, *words;
};

static void resolve(Loader* loader, void* library, Symbol* symbol) {
  for (size_t n = 0; n < sizeof BUILT_IN / sizeof *BUILT_IN; n++) {
    if (strcmp(BUILT_IN[n].name, symbol->name) == 0) {
      symbol->operation = BUILT_IN[n].operation;
      symbol->fewest_operands = BUILT_IN[n].fewest_operands;
      return;
    }
  }
  symbol->operation = OP_KERNEL;
  symbol->kernel = dlsym(library, formatted(loader, "__tvm_ffi_%s", symbol->name));
  require(loader, symbol->kernel);
}

static Symbol read_symbol(Reader* reader, void* library) {
  Symbol symbol = {.has_code = read_int32(reader)};
  symbol.name = kept_text(reader->loader, read_text(reader));
  symbol.start = read_int64(reader);
  symbol.end = read_int64(reader);
  symbol.arguments = read_int64(reader);
  symbol.registers = read_int64(reader);
  for (size_t names = read_count(reader, 8); names; names--) read_text(reader);
  if (!symbol.has_code) resolve(reader->loader, library, &symbol);
  return symbol;
}

static Value read_constant(Reader* reader) {
  Value value = {0};
  switch (read_int32(reader)) {
    case TAG_SHAPE:
      value.tensor.rank = read_count(reader, sizeof(int64_t));
      value.tensor.shape = KEPT(reader->loader, int64_t, value.tensor.rank);
      read_into(reader, value.tensor.shape, value.tensor.rank * sizeof(int64_t));
      break;
    case TAG_DTYPE: read_into(reader, &value.tensor.dtype, sizeof(DataType)); break;
    case TAG_STRING: read_text(reader); break;
    default: require(reader->loader, false);
  }
  return value;
}

// The library embeds a tree of modules, whose root is the program.
static Reader program_in(Loader* loader, void* library) {
  const char* embedded = dlsym(library, "__tvm_ffi__library_bin");
  require(loader, embedded);
  size_t size;
  memcpy(&size, embedded, sizeof size);
  Reader reader = open_memory(loader, embedded + sizeof size, size);
  for (int list = 0; list < 2; list++) read_numbers(&reader, &size);
  require(loader, strcmp(read_text(&reader), "relax.VMExecutable") == 0);
  reader.left = read_count(&reader, 1);
  require(loader, (uint64_t)read_int64(&reader) == MAGIC);
  read_text(&reader);  // The version, which the manifest's implies.
  return reader;
}

const Program* read_program(Loader* loader, void* library) {
  Reader reader = program_in(loader, library);
  Program* program = SCRATCH(loader, Program, 1);
  program->symbol_count = read_count(&reader, 1);
  program->symbols = SCRATCH(loader, Symbol, program->symbol_count);
  for (size_t n = 0; n < program->symbol_count; n++) {
    program->symbols[n] = read_symbol(&reader, library);
  }
  require(loader, read_int64(&reader) == 0);  // Memory scopes.
  program->constant_count = read_count(&reader, 1);
  program->constants = KEPT(loader, Value, program->constant_count);
  for (size_t n = 0; n < program->constant_count; n++) {
    program->constants[n] = read_constant(&reader);
  }
  program->starts = read_numbers(&reader, &program->instruction_count);
  program->words = read_numbers(&reader, &program->word_count);
  return program;
}

typedef struct {
  Loader* loader;
  const Program* program;
  const Symbol* symbol;
  const Value* const* known;
  Function function;
  size_t next_word;
} Decoder;

static int64_t next_word(Decoder* decoder) {
  require(decoder->loader, decoder->next_word < decoder->program->word_count);
  return decoder->program->words[decoder->next_word++];
}

static void allow_rank(Function* function, int rank) {
  if (rank > function->most_rank) function->most_rank = rank;
}

// Its top byte is its kind.
static Operand operand_of(Decoder* decoder, uint64_t word) {
  static const Value unused;
  const int64_t number = (int64_t)(word << 8) >> 8;
  const size_t place = number;
  const Value* constant = NULL;
  if (word >> 56 == OPERAND_NUMBER) {
    Value* value = KEPT(decoder->loader, Value, 1);
    *value = (Value){.number = number, .is_number = true};
    constant = value;
  } else if (word >> 56 == OPERAND_CONSTANT) {
    require(decoder->loader, place < decoder->program->constant_count);
    constant = &decoder->program->constants[place];
  } else if (number >= FIRST_SPECIAL_REGISTER) {
    constant = &unused;
  } else {
    require(decoder->loader, word >> 56 == OPERAND_REGISTER && place < decoder->symbol->registers);
    if (place < decoder->symbol->arguments) constant = decoder->known[place];
  }
  if (constant) allow_rank(&decoder->function, constant->tensor.rank);
  return (Operand){constant, place};
}

static void decode_operands(Decoder* decoder, Instruction* instruction, size_t count) {
  require(decoder->loader, count < decoder->program->word_count);
  instruction->count = count;
  instruction->operands = KEPT(decoder->loader, Operand, count);
  for (size_t n = 0; n < count; n++) {
    instruction->operands[n] = operand_of(decoder, next_word(decoder));
  }
  Function* function = &decoder->function;
  if (instruction->count > function->most_operands) function->most_operands = count;
}

static void decode_call(Decoder* decoder, Instruction* call) {
  const int64_t result = next_word(decoder);
  if (result < FIRST_SPECIAL_REGISTER) {
    call->result = result;
    require(decoder->loader, !operand_of(decoder, result).constant);
  }
  const size_t number = next_word(decoder);
  require(decoder->loader, number < decoder->program->symbol_count);
  const Symbol* called = &decoder->program->symbols[number];
  call->operation = called->operation;
  call->kernel = called->kernel;
  call->name = called->name;
  decode_operands(decoder, call, next_word(decoder));
  require(decoder->loader, !called->has_code && call->count >= called->fewest_operands);
  if (call->operation == OP_MAKE_SHAPE || call->operation == OP_MATCH_SHAPE) {
    allow_rank(&decoder->function, call->count / 2);  // It has two operands for each size.
  }
}

static void decode(Decoder* decoder, size_t position) {
  Instruction* instruction = &decoder->function.code[position];
  instruction->result = decoder->function.registers - 1;
  decoder->next_word = decoder->program->starts[decoder->symbol->start + position];
  const int64_t kind = next_word(decoder);
  if (kind == WORD_CALL) {
    decode_call(decoder, instruction);
    return;
  }
  require(decoder->loader, kind == WORD_GOTO || kind == WORD_IF);
  instruction->operation = kind == WORD_IF ? OP_JUMP_UNLESS : OP_JUMP;
  decode_operands(decoder, instruction, kind == WORD_IF);
  instruction->jump = next_word(decoder);
  require(decoder->loader, position + instruction->jump < decoder->function.length);
}

Function decode_function(Loader* loader, const Program* program, const char* name,
                         const Value* const* known, size_t argument_count, size_t output_count) {
  const Symbol *symbol = program->symbols, *end = symbol + program->symbol_count;
  while (symbol < end && strcmp(symbol->name, name)) symbol++;
  require(loader, symbol < end && symbol->has_code && symbol->arguments == argument_count);
  require(loader, symbol->start + 1 < symbol->end && symbol->end <= program->instruction_count);
  require(loader, argument_count <= symbol->registers);

  Decoder decoder = {loader, program, symbol, known, .function = {.most_rank = 1}};
  Function* function = &decoder.function;
  function->registers = symbol->registers + 1;
  function->length = symbol->end - symbol->start - 1;  // The last only returns the tuple.
  function->code = KEPT(loader, Instruction, function->length);
  for (size_t position = 0; position < function->length; position++) decode(&decoder, position);
  const Instruction* last = &function->code[function->length - 1];
  while (last > function->code && last->operation == OP_CLEAR) last--;  // They are never reached.
  require(loader, last->operation == OP_RETURN && (size_t)last->count == output_count);
  return *function;
}

// Marks the registers that an instruction passes on to the outputs, and says whether any is new.
static bool mark_sources(const Instruction* each, bool* is_returned) {
  bool passes_on = each->operation == OP_RESHAPE || each->operation == OP_ASSIGN;
  int count = each->operation == OP_RETURN ? each->count : passes_on && is_returned[each->result];
  bool is_new = false;
  for (const Operand* source = each->operands; source < each->operands + count; source++) {
    if (!source->constant && !is_returned[source->place]) {
      is_new = is_returned[source->place] = true;
    }
  }
  return is_new;
}

void give_results_their_own_memory(Loader* loader, Function* function) {
  Instruction *first = function->code, *end = first + function->length;
  bool* is_returned = SCRATCH(loader, bool, function->registers);
  for (bool is_changed = true; is_changed;) {  // A loop passes values backwards.
    is_changed = false;
    for (size_t n = function->length; n--;) is_changed |= mark_sources(first + n, is_returned);
  }
  bool* is_needed = SCRATCH(loader, bool, function->registers);
  for (Instruction* each = first; each < end; each++) {
    if (each->operation != OP_ALLOCATE_TENSOR) continue;
    require(loader, !each->operands[0].constant);
    if (is_returned[each->result]) {
      each->operation = OP_ALLOCATE_RESULT;
    } else {
      is_needed[each->operands[0].place] = true;
    }
  }
  for (Instruction* each = first; each < end; each++) {
    if (each->operation == OP_ALLOCATE_STORAGE && !is_needed[each->result]) {
      each->operation = OP_NOTHING;
    }
  }
}

// Reads an artifact's two JSON documents, into the loader's scratch memory.
#pragma once

#include "loader.h"

typedef enum { JSON_NULL, JSON_WORD, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
  JsonKind kind;
  const char* key;   // In an object.
  const char* text;  // A word is a number, true or false.
  size_t count;
  const struct Json *first, *next;
} Json;

#define EACH(item, parent) for (const Json* item = (parent)->first; item; item = item->next)

const Json* json_read(Loader* loader, const char* file);

// One that is missing is null.
const Json* json_field(const Json* object, const char* key);
const char* json_text(Loader* loader, const Json* value);
int64_t json_integer(Loader* loader, const Json* value);
bool json_is_true(const Json* value);

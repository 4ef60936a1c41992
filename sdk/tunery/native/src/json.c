#include "json.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_DEPTH = 32 };

typedef struct {
  Loader* loader;
  char* at;
} Parser;

static bool takes(Parser* parser, char sign) {
  parser->at += strspn(parser->at, " \t\r\n");
  if (*parser->at != sign) return false;
  parser->at++;
  return true;
}

static uint32_t hexadecimal(Parser* parser) {
  char digits[5] = {0};
  require(parser->loader, strspn(parser->at, "0123456789abcdefABCDEF") >= 4);
  memcpy(digits, parser->at, 4);
  parser->at += 4;
  return strtoul(digits, NULL, 16);
}

// After "\u". It writes UTF-8, with two bytes for a zero, which would end the string.
static char* code_point(Parser* parser, char* end) {
  uint32_t point = hexadecimal(parser);
  if (point >> 10 == 0xD800 >> 10 && strncmp(parser->at, "\\u", 2) == 0) {
    parser->at += 2;
    point = 0x10000 + ((point & 0x3FF) << 10 | (hexadecimal(parser) & 0x3FF));
  }
  int more = point && point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  *end++ = "\x00\xC0\xE0\xF0"[more] | point >> 6 * more;
  while (more--) *end++ = 0x80 | (point >> 6 * more & 0x3F);
  return end;
}

// After its first quote. It is decoded where it lies.
static const char* string(Parser* parser) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  char *start = parser->at, *end = start;
  for (char sign; (sign = *parser->at++) != '"';) {
    require(parser->loader, sign);
    if (sign != '\\') {
      *end++ = sign;
    } else if ((sign = *parser->at++) == 'u') {
      end = code_point(parser, end);
    } else {
      require(parser->loader, sign && strchr(escapes, sign));
      *end++ = meanings[strchr(escapes, sign) - escapes];
    }
  }
  *end = 0;
  return start;
}

static Json* value(Parser* parser, int depth);

static void members(Parser* parser, Json* parent, char closing, int depth) {
  if (takes(parser, closing)) return;
  const Json** link = &parent->first;
  do {
    const char* key = NULL;
    if (parent->kind == JSON_OBJECT) {
      require(parser->loader, takes(parser, '"'));
      key = string(parser);
      require(parser->loader, takes(parser, ':'));
    }
    Json* member = value(parser, depth + 1);
    member->key = key;
    *link = member;
    link = &member->next;
    parent->count++;
  } while (takes(parser, ','));
  require(parser->loader, takes(parser, closing));
}

static Json* value(Parser* parser, int depth) {
  require(parser->loader, depth < MOST_DEPTH);
  Json* json = SCRATCH(parser->loader, Json, 1);
  if (takes(parser, '{')) {
    json->kind = JSON_OBJECT;
    members(parser, json, '}', depth);
  } else if (takes(parser, '[')) {
    json->kind = JSON_ARRAY;
    members(parser, json, ']', depth);
  } else if (takes(parser, '"')) {
    json->kind = JSON_STRING;
    json->text = string(parser);
  } else {
    size_t length = strcspn(parser->at, ",]} \t\r\n");
    require(parser->loader, length);
    json->text = memcpy(SCRATCH(parser->loader, char, length + 1), parser->at, length);
    json->kind = strcmp(json->text, "null") ? JSON_WORD : JSON_NULL;
    parser->at += length;
  }
  return json;
}

const Json* json_read(Loader* loader, const char* file) {
  Reader reader = open_file(loader, file);
  Parser parser = {loader, read_bytes(&reader, reader.left)};
  const Json* document = value(&parser, 0);
  require(loader, document->kind == JSON_OBJECT && takes(&parser, 0));
  return document;
}

const Json* json_field(const Json* object, const char* key) {
  static const Json missing = {.kind = JSON_NULL};
  EACH (member, object) {
    if (member->key && strcmp(member->key, key) == 0) return member;
  }
  return &missing;
}

const char* json_text(Loader* loader, const Json* value) {
  require(loader, value->kind == JSON_STRING || value->kind == JSON_WORD);
  return value->text;
}

int64_t json_integer(Loader* loader, const Json* value) {
  char* end;
  int64_t number = strtoll(json_text(loader, value), &end, 10);
  require(loader, value->kind == JSON_WORD && !*end);
  return number;
}

bool json_is_true(const Json* value) {
  return value->kind == JSON_WORD && strcmp(value->text, "true") == 0;
}

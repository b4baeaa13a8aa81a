// Packs a quantized matrix's panels, and reads one output back.
#include <bit>
#include <cmath>
#include <cstring>

#include "model/matrix.h"

namespace multigraft {

namespace {

float to_float(const char* at, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(at);
  const uint32_t bits = *reinterpret_cast<const uint16_t*>(at), size = bits & 0x7fff;
  if (dtype == Dtype::kBfloat16) return std::bit_cast<float>(bits << 16);
  const float value = size < 0x400    ? size * 0x1p-24f
                      : size < 0x7c00 ? std::bit_cast<float>((size << 13) + ((127 - 15) << 23))
                                      : NAN;
  return bits >> 15 ? -value : value;
}

size_t place_of(int item_bytes, int item, int column) {
  return item_bytes * (item * kPanelColumns + (item_bytes == 1 ? byte_place(column) : column));
}

// One output's codes for one group. Its words are kPanelColumns apart.
template <int kBits>
void pack_group(const Word (&quads)[8], Word flip, Word* dst) {
  constexpr int kMore = kBits - 4;
  Word words[kBits] = {};
  for (int q = 0; q < 8; ++q) {
    if constexpr (kBits == 8) {
      words[q] = quads[q] ^ flip;
    } else {
      words[q / 2] |= (quads[q] & 0x0f0f0f0f) << q % 2 * 4;
      if constexpr (kMore > 0) {
        const Word high = quads[q] >> 4 & 0x01010101 * ((1 << kMore) - 1);
        words[4 + q * kMore / 8] |= high << q * kMore % 8;
      }
    }
  }
  for (int k = 0; k < kBits; ++k) dst[k * kPanelColumns] = words[k];
}

// The level of one output's input in a group, as the GEMM takes it.
float level_at(const Format& format, int int8_offset, const char* group, int column, int input) {
  if (format.is_fp8) {
    const int code = uint8_t(group[(input / 2 * kPanelColumns + column) * 2 + input % 2]);
    const uint16_t half = (code & 0x80) << 8 | (code & 0x7f) << 7;
    return to_float(reinterpret_cast<const char*>(&half), Dtype::kFloat16);
  }
  const auto byte = [&](int k) {
    return uint8_t(group[sizeof(Word) * (k * kPanelColumns + column) + input % 4]);
  };
  const int quad = input / 4, more = format.bits - 4;
  if (format.bits == 8) return int8_t(byte(quad) - int8_offset);
  int code = byte(quad / 2) >> quad % 2 * 4 & 15;
  if (more) code |= (byte(4 + quad * more / 8) >> quad * more % 8 & ((1 << more) - 1)) << 4;
  return format.has_table ? format.table[code] : code - (1 << (format.bits - 1));
}

}  // namespace

// The GEMM also reads what pads a short block or panel, which an arena gives as zeros.
void Matrix::fill_panel(const Kernels& kernels, const QuantizedTensor& tensor, int first_row,
                        int index) {
  const Format& format = *format_;
  const int columns = panel(index).columns, bits = format.bits;
  const Word flip = kernels.quantized.int8_offset ? 0 : 0x80808080;
  const auto pack = bits == 4 ? pack_group<4> : bits == 5 ? pack_group<5>
                    : bits == 6 ? pack_group<6> : pack_group<8>;
  char* block = reinterpret_cast<char*>(words_ + index * panel_words_);
  for (int first = 0; first < inputs_; first += kBlockValues) {
    const int count = std::min(kBlockValues, inputs_ - first);
    const auto layout = format.layout(count);
    for (int c = 0; c < columns; ++c) {
      const size_t row = first_row + c;
      for (int f = 0; f < Format::kCodes; ++f) {
        const auto field = Format::Field(f);
        const int bytes = format.item_bytes(field), num_items = format.num_items(field, count);
        const size_t row_items = format.num_items(field, inputs_);
        const size_t start = row * row_items + format.num_items(field, first);
        for (int item = 0; item < num_items; ++item) {
          const uint8_t* src = tensor.fields[f] + (start + item) * bytes;
          char* dst = block + layout[f] + place_of(bytes, item, c);
          bytes == 1 ? std::memcpy(dst, src, 1) : bytes == 2 ? std::memcpy(dst, src, 2)
                                                             : std::memcpy(dst, src, 4);
        }
      }
      const uint8_t* codes = tensor.fields[Format::kCodes] + row * inputs_ + first;
      char* group = block + layout[Format::kCodes];
      for (int i = 0; i < count; i += kGroupValues, group += sizeof(Word) * bits * kPanelColumns) {
        Word quads[8] = {};
        count - i >= kGroupValues ? std::memcpy(quads, codes + i, kGroupValues)
                                  : std::memcpy(quads, codes + i, count - i);
        if (!format.is_fp8) {
          pack(quads, flip, reinterpret_cast<Word*>(group) + c);
          continue;
        }
        for (int k = 0; k < kGroupValues / 2; ++k) {
          reinterpret_cast<uint16_t*>(group)[k * kPanelColumns + c] = quads[k / 2] >> k % 2 * 16;
        }
      }
    }
    block += layout[Format::kEnd];
  }
}

void Matrix::add_quantized_output(const Kernels& kernels, int output, float factor,
                                  float* dst) const {
  const Format& format = *format_;
  const int column = output % kPanelColumns, int8_offset = kernels.quantized.int8_offset;
  const float half = 1 << (format.bits - 1);
  const char* block = reinterpret_cast<const char*>(panel(output / kPanelColumns).words);
  for (int first = 0; first < inputs_; first += kBlockValues) {
    const int count = std::min(kBlockValues, inputs_ - first);
    const auto layout = format.layout(count);
    const auto item = [&](Format::Field field, int index) -> float {
      const int bytes = format.item_bytes(field);
      const char* at = block + layout[field] + place_of(bytes, index, column);
      if (bytes > 1) return to_float(at, format.scale_dtype);
      return format.is_zero_points(field) ? uint8_t(*at) : int8_t(*at);
    };
    for (int g = 0, i = 0; i < count; ++g) {
      float scale = item(Format::kScales, g) * format.unit, middle = 0;
      if (format.has_superblocks) scale *= item(Format::kSuperScales, 0);
      if (format.offsets == Offsets::kMinimums) {
        const float super = format.has_superblocks ? item(Format::kSuperMinimums, 0) : 1;
        middle = scale * half + item(Format::kOffsets, g) * super;
      } else if (format.offsets == Offsets::kZeroPoints) {
        middle = scale * (half - item(Format::kOffsets, g));
      }
      for (const int end = std::min(count, i + format.group); i < end; ++i) {
        const char* group = block + layout[Format::kCodes] +
                            sizeof(Word) * (i / kGroupValues) * format.bits * kPanelColumns;
        const float level = level_at(format, int8_offset, group, column, i % kGroupValues);
        dst[order_ ? order_[first + i] : first + i] += factor * (scale * level + middle);
      }
    }
    block += layout[Format::kEnd];
  }
}

}  // namespace multigraft

// Lossless 12-bit storage of bfloat16 panels. A decode step waits for memory, and the high byte of
// nearly every weight (its sign and seven bits of its exponent) is one of 16 in its panel.
//
// A compressed panel is its header, its exceptions, and a CompressedRow for each word of depth.
#pragma once

#include <bit>

#include "kernels/tile.h"

namespace multigraft::ISA {

typedef uint8_t Bytes __attribute__((vector_size(sizeof(Words))));

inline constexpr int kRowValues = 2 * kPanelColumns, kVectorBytes = sizeof(Bytes);

struct CompressedRow {
  uint8_t lows[kRowValues];
  uint8_t codes[kRowValues / 2];  // a nibble for each high byte
};

// A weight whose high byte has no code: the index of its value in the panel, then that byte.
using Exception = uint32_t;
inline constexpr Exception kLastException = UINT32_MAX;

struct CompressedHeader {
  uint8_t highs[16];  // by code
  uint32_t bytes;     // with the exceptions, which end in kLastException
};

// Two vectors of values are one of low bytes and one of high bytes, interleaved in runs of 16.
constexpr int byte_of(int value) {
  const int half = value / (kVectorBytes / 2), place = value % (kVectorBytes / 2);
  return place / 8 * 16 + half * 8 + place % 8;
}

template <int kHalf>
INLINE Bytes interleave(Bytes lows, Bytes highs) {
  return [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
    return __builtin_shufflevector(
        lows, highs, (byte_of((kHalf * kVectorBytes + kByte) / 2) + kByte % 2 * kVectorBytes)...);
  }(std::make_integer_sequence<int, kVectorBytes>());
}

// Reads a compressed panel's rows in order.
class Decompressor {
 public:
  INLINE explicit Decompressor(const Word* panel) {
    const auto* header = reinterpret_cast<const CompressedHeader*>(panel);
    for (int at = 0; at < kVectorBytes; at += 16) std::memcpy((char*)&highs_ + at, header, 16);
    exception_ = reinterpret_cast<const Exception*>(header + 1);
    row_ = reinterpret_cast<const CompressedRow*>((const char*)panel + header->bytes);
  }

  INLINE bool has_exception(int num_rows) const {
    return __builtin_expect(*exception_ >> 8 < num_read_ + num_rows * kRowValues, 0);
  }

  // Reads a row as if it had no exception.
  INLINE void read_row(Words* dst) {
    UNROLL for (size_t at = 0; at < sizeof *row_; at += kLineBytes) {
      __builtin_prefetch((const char*)(row_ + kLeadRows) + at);
    }
    UNROLL for (int v = 0; v < kRowValues / kVectorBytes; ++v) {
      const Words both = load_as<Words>(row_->codes + v / 2 * kVectorBytes);
      const Bytes highs = (Bytes)look_up(highs_, (v % 2 ? both >> 4 : both) & 0x0f0f0f0f);
      const Bytes lows = load_as<Bytes>(row_->lows + v * kVectorBytes);
      dst[2 * v] = (Words)interleave<0>(lows, highs);
      dst[2 * v + 1] = (Words)interleave<1>(lows, highs);
    }
    ++row_, num_read_ += kRowValues;
  }

  INLINE void read(int num_rows, Word* dst) {
    const uint32_t first = num_read_;
    ROLLED for (int r = 0; r < num_rows; ++r) read_row((Words*)(dst + r * kPanelColumns));
    for (; has_exception(0); ++exception_) {
      reinterpret_cast<uint8_t*>(dst)[2 * ((*exception_ >> 8) - first) + 1] = *exception_;
    }
  }

 private:
  static constexpr int kLeadRows = 8;  // from the second-level cache to the first

  Words highs_;
  const CompressedRow* row_;
  const Exception* exception_;
  uint32_t num_read_ = 0;
};

inline void add_compressed_column(Panel panel, int column, int inputs, float factor, float* dst) {
  const auto* header = reinterpret_cast<const CompressedHeader*>(panel.words);
  const auto* rows =
      reinterpret_cast<const CompressedRow*>((const char*)panel.words + header->bytes);
  // A column's two values have neighbouring bytes.
  const int vector = 2 * column / kVectorBytes, place = byte_of(2 * column % kVectorBytes);
  const auto* exception = reinterpret_cast<const Exception*>(header + 1);
  for (int i = 0; i < inputs; ++i) {
    const CompressedRow& row = rows[i / 2];
    const uint32_t index = i / 2 * kRowValues + 2 * column + i % 2;
    while (*exception >> 8 < index) ++exception;
    const int code = row.codes[vector / 2 * kVectorBytes + place + i % 2] >> vector % 2 * 4 & 15;
    const uint32_t high = *exception >> 8 == index ? *exception : header->highs[code];
    const uint32_t low = row.lows[vector * kVectorBytes + place + i % 2];
    dst[i] += factor * std::bit_cast<float>(high << 24 | low << 16);
  }
}

// The first of the eight neighbouring magnitudes of a high byte that cover the most weights.
inline int choose_window(const Bfloat16* values, size_t count) {
  constexpr size_t kStride = 7;  // odd, so that the sample meets every column
  int counts[128] = {}, best = 0, most = 0;
  for (size_t i = 0; i < count; i += kStride) ++counts[values[i] >> 8 & 127];
  for (int first = 0; first + 8 <= 128; ++first) {
    int covered = 0;
    for (int i = first; i < first + 8; ++i) covered += counts[i];
    if (covered > most) most = covered, best = first;
  }
  return best;
}

inline size_t compress_panel(Panel panel, Word* dst) {
  const size_t count = size_t(panel.depth) * kRowValues;
  if (panel.columns < kPanelColumns || count >= kLastException >> 8) return 0;
  const auto* values = reinterpret_cast<const Bfloat16*>(panel.words);
  const uint8_t first = choose_window(values, count);
  auto* header = reinterpret_cast<CompressedHeader*>(dst);
  for (int code = 0; code < 16; ++code) header->highs[code] = (first + code % 8) | code / 8 << 7;
  const auto has_code = [&](Bfloat16 value) { return uint16_t((value >> 8 & 127) - first) < 8; };

  // With more exceptions than rows, patching them would cost more than the smaller size saves.
  auto* exception = reinterpret_cast<Exception*>(header + 1);
  const Exception* const end = exception + panel.depth;
  for (size_t row = 0; row < count; row += kRowValues) {
    uint16_t num_coded = 0;
    for (int i = 0; i < kRowValues; ++i) num_coded += has_code(values[row + i]);
    for (size_t i = row; num_coded < kRowValues && i < row + kRowValues; ++i) {
      if (has_code(values[i])) continue;
      if (exception == end) return 0;
      *exception++ = i << 8 | values[i] >> 8;
    }
  }
  *exception++ = kLastException;
  header->bytes = round_up((char*)exception - (char*)dst, kLineBytes);

  auto* row = reinterpret_cast<CompressedRow*>((char*)dst + header->bytes);
  for (const Bfloat16* const stop = values + count; values < stop; values += kRowValues, ++row) {
    uint8_t lows[kRowValues], codes[kRowValues];
    for (int i = 0; i < kRowValues; ++i) {
      lows[i] = values[i];
      codes[i] = (((values[i] >> 8) - first) & 7) | (values[i] >> 12 & 8);
    }
    UNROLL for (int i = 0; i < kRowValues; i += 8) {
      const int vector = i / kVectorBytes, place = byte_of(i % kVectorBytes);
      std::memcpy(row->lows + vector * kVectorBytes + place, lows + i, 8);
      if (vector % 2) continue;
      const uint64_t both =
          load_as<uint64_t>(codes + i) | load_as<uint64_t>(codes + i + kVectorBytes) << 4;
      store_as(row->codes + vector / 2 * kVectorBytes + place, both);
    }
  }
  return (char*)row - (char*)dst;
}

}  // namespace multigraft::ISA

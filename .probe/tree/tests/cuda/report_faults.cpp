// Makes each fault that the emulator finds fail the current test, and keeps it from spoiling the next.
#include <doctest/doctest.h>

#include <cstdlib>

#include "emulator/control.hpp"

namespace {

struct FaultListener : doctest::IReporter {
  explicit FaultListener(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& /*test*/) override {
    emulator::clear_faults();
    emulator::set_fault_handler([](const std::string& message) { FAIL_CHECK(message); });
  }

  // Outside a test, nothing else would make the program fail.
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {
    emulator::set_fault_handler([](const std::string& /*message*/) { std::abort(); });
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};

}  // namespace

REGISTER_LISTENER("emulator", 1, FaultListener);
